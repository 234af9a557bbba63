#pragma once

#include "core/criu/job_forks.h"
#include "core/criu/waiting_chunks.h"

namespace ckpt {

/// What lets one dump's pages wait in RAM until the job runs again.
class LateMemory {
 public:
  /// Starts to get the room for copies ready. See JobForks for the other arguments.
  LateMemory(Pipeline& pipeline, pid_t root, bool is_outside, const LatePlan& plan,
             std::uint64_t left_bytes_max);

  /// See JobForks.
  int probes_socket() const { return forks_.probes_socket(); }
  /// Waits for one poll interval at most; true when that room is ready.
  bool is_ready() { return touching_.wait_briefly(); }
  /// For the work within the pause, since the command's workers may be waiting for storage.
  Pipeline& workers() { return workers_; }

  // The rest needs CRIU to have begun its first file.

  /// As much as can be spared now. Call it once.
  MutableBytes room_for_copies() const;
  bool has_fork(pid_t inner) const { return forks_.of(inner) != nullptr; }
  /// Adds the fork's pages to CRIU's `pagemap` of that process, and returns their size. `offsets`
  /// gets where each of CRIU's own windows then lies in the pages file. Any thread may call this.
  std::uint64_t add_forked_pages(pid_t inner, std::vector<std::byte>& pagemap,
                                 std::vector<std::uint64_t>& offsets);

  /// A process's pages file, and the first sequence number that it has not used.
  struct File {
    std::uint32_t stream = 0;
    std::atomic<std::uint64_t>* chunks = nullptr;
  };
  /// Stores all that was so added, and gives the forks up. `files` is by process.
  void store_forked_pages(ChunkStore& store, const std::map<pid_t, File>& files);

 private:
  struct Window : PageWindow {
    pid_t process = 0;
  };

  std::map<pid_t, page_frames::Entries> shared_frames_of(std::span<const Window> windows) const;

  Pipeline& pipeline_;
  const LatePlan plan_;
  Pipeline workers_;
  const Mapping room_;
  const std::uint64_t touched_;
  JobForks forks_;
  std::mutex mutex_;
  std::map<std::uint64_t, std::vector<Window>> windows_;  // by address
  TaskGroup touching_;
};

}  // namespace ckpt
