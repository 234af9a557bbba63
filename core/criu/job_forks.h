#pragma once

#include <condition_variable>
#include <map>

#include "core/base/thread_group.h"
#include "core/criu/forked_memory.h"
#include "core/criu/late_plan.h"

namespace ckpt {

/// Has the probe fork a job's processes once CRIU has frozen them, and keeps the forks' memory. It
/// gives that up as soon as the job might need the room.
class JobForks {
 public:
  /// `is_outside` if CRIU runs in our PID namespace, and the job in another. CRIU must be left no
  /// more than `left_bytes_max` of the forked processes' pages.
  JobForks(Pipeline& pipeline, pid_t root, bool is_outside, const LatePlan& plan,
           std::uint64_t left_bytes_max);
  ~JobForks();

  /// The end of a socket that CRIU must inherit as probe::kForkSocket.
  int probes_socket() const { return theirs_.get(); }

  // The rest holds once CRIU has begun its first pages file. Any thread may call it.

  /// Null unless the process that the job knows as `inner` has one.
  const ForkedMemory* of(pid_t inner) const;
  /// What the forks can come to take.
  std::uint64_t room() const;
  /// Why a fork's memory could not be read.
  Error loss() const;
  /// Has the kernel free the forks' memory, and does not wait for that.
  void let_go() const;

 private:
  void serve();
  void answer(pid_t asked);
  void watch_memory();
  bool receive(MutableBytes into) const;

  Pipeline& pipeline_;
  const pid_t root_;
  const bool is_outside_;
  const LatePlan plan_;
  std::uint64_t left_bytes_max_;
  UniqueFd ours_;
  UniqueFd theirs_;
  std::vector<pid_t> pids_;
  PidMap ours_by_crius_;

  mutable std::mutex mutex_;
  std::condition_variable closing_;
  std::map<pid_t, std::unique_ptr<ForkedMemory>> forks_;
  std::uint64_t room_ = 0;
  bool is_closed_ = false;
  bool was_short_ = false;
  ThreadGroup watcher_;
  ThreadGroup server_;
};

}  // namespace ckpt
