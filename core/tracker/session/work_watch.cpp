#include "core/tracker/session/work_watch.h"

#include "core/tracker/futex.h"
#include "core/tracker/hooks/rebinding.h"
#include "core/tracker/session/kernel_check.h"
#include "core/tracker/tracker.h"

namespace ckpt::tracker {

// Any of the mutexes may be held by a thread that waits for the very work in question.
bool WorkWatch::has_settled() {
  // A launch that waits for a wake is counted as under way.
  if (tracker_.gate.is_parked()) return true;
  const LaunchLimit& limit = tracker_.gate.launch_limit();
  if (limit.is_launching() || tracker_.gate.has_captures()) return false;
  const std::uint64_t launches = limit.launches();
  if (marked_launches_ == launches && is_marked_work_done_) return true;
  const std::unique_lock contexts(tracker_.contexts_mutex, std::try_to_lock);
  const std::unique_lock captures(tracker_.gate.captures_mutex(), std::try_to_lock);
  std::unique_lock gpus(tracker_.mutex, std::try_to_lock);
  if (!contexts || !captures || !gpus || tracker_.gate.has_captures()) return false;
  if (std::exchange(marked_launches_, launches) != launches) tracker_.gpus.mark_work();
  return is_marked_work_done_ = tracker_.gpus.has_done_marked_work();
}

// Loading a kernel can wait for the job's work, and a collective can last for ever.
bool wait_for_progress(Tracker& tracker, std::chrono::milliseconds patience) {
  constexpr std::chrono::seconds kTimeToCompile(20);
  if (patience.count() == 0) return false;
  if (tracker.gate.launch_limit().is_imposed()) tracker.gate.launch_limit().impose(kTimeToCompile);
  {
    const std::lock_guard captures(tracker.gate.captures_mutex());
    if (tracker.gate.has_captures()) return true;
    const std::lock_guard lock(tracker.mutex);
    tracker.gpus.mark_work();
  }
  for (const auto deadline = now() + patience; now() < deadline; ::usleep(200)) {
    const std::lock_guard lock(tracker.mutex);
    if (tracker.gpus.has_done_marked_work()) return true;
  }
  return false;
}

Failure prepare_kernels(Tracker& tracker, std::chrono::milliseconds patience) {
  if (tracker.status.is_paused == 0) rebind_imports();
  const std::lock_guard contexts(tracker.contexts_mutex);
  std::unique_lock lock(tracker.mutex);
  for (int number = 0; number < static_cast<int>(kGpusMax); ++number) {
    // A process that only borrows memory has GPU work to wait for too.
    if (tracker.status.gpus[number].tracked_bytes > 0 || tracker.status.id != 0 ||
        tracker.allocations.parked_bytes(number) > 0) {
      tracker.gpus.attach(number);
    }
  }
  tracker.gpus.release_reserves();
  for (std::size_t number = 0; number < kGpusMax; ++number) {
    Gpu& gpu = tracker.gpus[number];
    if (gpu.context == nullptr || gpu.has_kernels()) continue;
    // The driver loads its compiler, and a thread of the job's may be allocating within a dlopen.
    lock.unlock();
    if (!wait_for_progress(tracker, patience)) return {kTimedOut, "the job's work"};
    Failure failure = load_kernels(gpu.context, gpu.kernels);
    if (!failure) failure = check_kernels(tracker.gpus, static_cast<std::uint32_t>(number));
    if (failure) {
      gpu.kernels = {};
      return failure;
    }
    lock.lock();
  }
  return {};
}

}  // namespace ckpt::tracker
