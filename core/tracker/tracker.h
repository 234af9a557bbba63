#pragma once

#include "core/tracker/blocks.h"
#include "core/tracker/gate.h"
#include "core/tracker/host_memory.h"
#include "core/tracker/lender.h"
#include "core/tracker/preemption.h"
#include "core/tracker/ram_arena.h"
#include "core/tracker/shared_events.h"
#include "core/tracker/survey.h"

// The library that `ckpt run --track` preloads. It owns the job's big GPU allocations, so that it
// can move their bytes itself and give the memory up. It needs nothing but libc, and is never
// destroyed, since the job may call the driver until its very end.
namespace ckpt::tracker {

struct Tracker {
  explicit Tracker(Status& published) : status(published) {}

  /// Whether a save is still reading the old memory. That begins only while the gate is closed.
  bool has_shadows() const;
  /// Call it without `mutex`.
  void wait_for_shadows() const;
  /// Drops what was in the GPU's primary context, if that has been destroyed. The caller holds
  /// `contexts_mutex`.
  void forget_if_ended(int gpu);

  /// Frees the doomed blocks once their GPUs are idle, unless a graph is being captured. Returns
  /// the driver's code for that wait. Call it without `mutex`.
  int free_doomed();
  /// A handle for another process's allocation. Call it without `mutex`.
  Failure borrow(Handle* handle, Loan loan);

  Status& status;
  Gate gate;
  Preemption preemption{status};

  /// For the members below. The closed gate does as well.
  std::mutex mutex;
  Partners partners{status};
  Borrower borrower{mutex, partners};
  Lender lender{*this};
  Allocations allocations{status, borrower};
  HostMemory host_memory;
  SharedEvents events;
  Gpus gpus{status};
  Blocks blocks{allocations, gpus};
  /// Freed when nothing could wait for the GPU: asynchronously, or during a capture.
  std::vector<Block> doomed;

  /// Held to destroy a context, and to use one while the job runs. Taken before `mutex`.
  std::mutex contexts_mutex;
  std::array<std::atomic<std::uint64_t>, kGpusMax> shadow_bytes{};

  /// Held throughout a session, for the members below.
  std::mutex session_mutex;
  Survey survey;
  RamArena ram;
  bool keeps_ram = false;
};

constinit inline std::atomic<Tracker*> tracker_instance = nullptr;
Tracker& make_tracker();

/// A child of fork starts with a new one.
inline Tracker& tracker() {
  Tracker* found = tracker_instance;
  return found != nullptr ? *found : make_tracker();
}

}  // namespace ckpt::tracker
