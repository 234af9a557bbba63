#pragma once

#include <future>
#include <map>
#include <mutex>

#include "core/job/context.h"

namespace ckpt {

/// Keeps the snapshots of arriving jobs in memory, so that no job waits for the server's disk. One
/// that outlasts its migration is moved there. A link in `links` names each, for the next server.
class ArrivalMemory final : public ArrivalSpools {
 public:
  struct Options {
    Path snapshots;
    Path links;
  };

  ArrivalMemory(const Context& context, Options options)
      : context_(context), options_(std::move(options)) {}

  void reserve(const std::string& name, std::uint64_t bytes, std::uint64_t gpu_bytes) override;
  void end_upload(const std::string& name) override;
  std::optional<Path> find(const std::string& name) const override;

  /// Where the snapshot is, here or on disk. It stays there until unpin().
  Path pin(const std::string& name);
  void unpin(const std::string& name);
  /// Deletes it from memory, and sees to it that no move to the disk brings it back.
  void remove(const std::string& name);
  /// Begins to move one snapshot that nobody has come for, unless one is being moved. One thread
  /// calls it, over and over.
  void move_idle_to_disk();

 private:
  struct Use {
    std::uint64_t reserved_bytes = 0;
    std::uint64_t job_bytes = 0;  // what its restore takes besides
    bool is_pinned = false;
    Clock::time_point idle_from;
  };

  void move_to_disk(const std::string& name, const Path& place) noexcept;
  void remove_locked(const std::string& name);

  const Context& context_;
  const Options options_;
  std::mutex mutex_;
  std::map<std::string, Use> uses_;
  std::future<void> move_;
};

/// Its name goes at once, and nobody waits while its space is freed.
void remove_in_background(const Path& directory);

}  // namespace ckpt
