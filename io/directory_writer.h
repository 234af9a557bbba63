#pragma once

#include <deque>
#include <optional>

#include "io/pack_io.h"

namespace ckpt {

/// Builds a snapshot in its staging directory, and publishes it under `location`.
class DirectoryWriter final : public SnapshotWriter {
 public:
  static constexpr std::uint64_t kPackBytes = 512 * kMiB;

  DirectoryWriter(PackIo& io, Path location, std::string id, bool replace,
                  std::uint64_t pack_bytes = kPackBytes);

  void write(Bytes record, Done done) override;
  bool is_immediate() const override { return immediate_; }
  std::unique_ptr<RecordSource> read_back() override;
  void commit(Manifest& manifest, std::span<const Extent> extents) override;

 private:
  struct Pack {
    PackFile file;
    std::uint64_t used = 0;
    std::uint64_t capacity = 0;
  };

  std::uint32_t take_pack_with_room(std::uint64_t bytes);
  std::uint32_t create_pack(std::uint64_t bytes);
  std::uint64_t preallocate(const PackFile& file, std::uint64_t at_least) const;
  void write_synced(const std::string& name, Bytes bytes) const;
  bool publish_by_rename() const;
  void publish_in_place(const Manifest& manifest) const;

  PackIo& io_;
  const Path location_;
  const std::string id_;
  const bool replace_;
  const std::uint64_t pack_bytes_;
  const Path staging_;
  bool immediate_ = false;

  std::mutex mutex_;
  std::deque<Pack> packs_;
  std::vector<std::uint32_t> available_;  // packs that are neither full nor being copied into
};

}  // namespace ckpt
