#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>

#include "core/os/procfs.h"
#include "io/parent_chunks.h"

namespace ckpt {

/// Builds a snapshot in its staging directory, and publishes it as `directory`. It deletes nothing
/// by itself, since its records may be a job's only state: see Drafts::clean_up.
class DirectoryWriter final : public SnapshotSink {
 public:
  static constexpr std::uint64_t kPackBytes = 512 * kMiB;

  DirectoryWriter(PackIo& io, Path directory, std::string id, bool replace,
                  const std::vector<ProcessId>& dependants, std::uint64_t pack_bytes = kPackBytes);

  void write(Bytes record, Done done) override;
  bool is_immediate() const override { return immediate_; }
  std::optional<RecordLocation> reuse(Hash hash, std::uint32_t length) override;
  void check_reusable(Pipeline& pipeline) override;
  bool has_checked(Hash hash) const override { return checked_ && checked_->contains(hash); }
  std::unique_ptr<RecordSource> read_back() override;
  void discard(RecordLocation record) noexcept override;
  void commit(Manifest& manifest, std::span<const Extent> extents) override;

  /// The packs so far, as the locations of records number them.
  std::vector<PackInfo> packs();
  /// Lets reuse() draw on the snapshots at `parents`, the likeliest first, and returns the hashes
  /// of their chunks. Passes over one that cannot be read. Without `check`, their records are taken
  /// on trust, which suits a snapshot that is checked before anything depends on it. With a
  /// `notary`, which must outlive the writer, the check is the notary's. The packs that are still
  /// as in `checked` have had theirs. Call it before any write.
  std::vector<Hash> share_with(const std::vector<Path>& parents, bool check,
                               const Notary* notary = nullptr, const CheckedParts& checked = {});
  /// For a writer in memory: reuse() then copies single records from a parent on disk, not packs.
  void reuse_by_copying() { copies_records_ = true; }

 private:
  struct Pack {
    PackFile file;
    std::uint64_t used = 0;
    std::uint64_t capacity = 0;
    bool shared = false;
  };
  struct TakenOver {
    std::uint32_t pack = 0;
    bool is_checked = false;
  };
  class Reader;

  PackFile file_of(std::uint32_t pack);
  std::optional<RecordLocation> copy_in(RecordLocation from, Hash hash, std::uint32_t length);
  std::optional<TakenOver> take_over(std::uint32_t parent_pack);
  std::set<std::uint32_t> mostly_dead_packs(std::span<const Extent> extents);
  void move_records_out_of(const std::set<std::uint32_t>& packs, std::vector<Extent>& extents);
  std::vector<PackInfo> finish_packs(std::vector<Extent>& extents);

  std::uint32_t take_pack_with_room(std::uint64_t bytes);
  std::uint32_t create_pack(std::uint64_t bytes);
  std::uint64_t preallocate(const PackFile& file, std::uint64_t at_least) const;
  void write_synced(const std::string& name, Bytes bytes) const;
  void publish(const Manifest& manifest) const;
  bool publish_by_rename(bool swaps) const;
  void publish_in_place(const Manifest& manifest) const;

  PackIo& io_;
  const Path directory_;
  const std::string id_;
  const bool replace_;
  const std::uint64_t pack_bytes_;
  const Path staging_;
  bool immediate_ = false;

  ParentChunks parents_;
  bool checks_parents_ = true;
  const Notary* notary_ = nullptr;
  std::set<std::string> checked_packs_;
  bool copies_records_ = false;
  std::optional<std::map<Hash, RecordLocation>> checked_;
  std::mutex sharing_mutex_;
  std::map<std::uint32_t, std::optional<TakenOver>> taken_over_;  // by the parents' numbers
  std::mutex mutex_;
  std::deque<Pack> packs_;
  std::vector<std::uint32_t> available_;  // packs that are neither full nor being copied into
};

}  // namespace ckpt
