#pragma once

#include "core/os/lock_file.h"
#include "io/local_storage.h"
#include "io/recording.h"

namespace ckpt {

/// Copies of snapshots from buckets and peers, in a directory that any number of commands may use
/// at once. It holds them as they are stored, so those of encrypted snapshots are encrypted.
/// Trouble with the directory costs a note, and the snapshot is then read from where it is. Use it
/// from one thread. `storage` and `pipeline` must outlive it.
class SnapshotCache {
 public:
  /// Without `bytes_max`, it takes at most half of its file system, and leaves a fifth free.
  SnapshotCache(LocalStorage& storage, Pipeline& pipeline, Path directory,
                std::optional<std::uint64_t> bytes_max);

  /// As Repository::open(). It asks `source` only which snapshot has that name now, if it has a
  /// copy of that one. Otherwise one command makes a copy of what it reads, and the others wait.
  Snapshot open(Repository& source, const std::string& name, Trust trust);

  /// Runs `use`, which may open() a snapshot, and keeps the new copy if it succeeds. If it fails on
  /// a copy that is damaged, that is dropped, and it runs again.
  void with_copies(const std::function<void()>& use);

 private:
  struct Filling {
    LockFile lock;
    std::shared_ptr<Recording> recording;
  };

  bool is_usable() const;
  std::optional<Snapshot> open_copy(const std::string& address, const std::string& entry);
  std::optional<LockFile> await_turn(const std::string& entry);
  bool make_room(const std::string& entry, std::uint64_t bytes);
  void drop(const std::string& entry);

  Pipeline& pipeline_;
  const Path directory_;
  const std::optional<std::uint64_t> bytes_max_;
  const std::shared_ptr<Repository> copies_;
  std::optional<Filling> filling_;
  std::string opened_copy_;
};

/// `source`, with its snapshots opened through `cache`, which must outlive it.
std::shared_ptr<Repository> cached(std::shared_ptr<Repository> source, SnapshotCache& cache);

}  // namespace ckpt
