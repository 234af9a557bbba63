#pragma once

#include "core/tracker/hooks/gate.h"
#include "core/tracker/memory/blocks.h"
#include "core/tracker/memory/host_memory.h"
#include "core/tracker/memory/managed_memory.h"
#include "core/tracker/memory/ram_arena.h"
#include "core/tracker/memory/survey.h"
#include "core/tracker/parking/free_memory.h"
#include "core/tracker/parking/shelves.h"
#include "core/tracker/parking/tenant.h"
#include "core/tracker/session/preemption.h"
#include "core/tracker/sharing/lender.h"
#include "core/tracker/sharing/shared_events.h"

// The library that `ckpt run --track` preloads. It owns the job's big GPU allocations, so that it
// can move their bytes itself and give the memory up. It needs nothing but libc, and is never
// destroyed, since the job may call the driver until its very end.
//
//   hooks/     How the job's calls reach the tracker, the gate that they pass, and its answers.
//   memory/    The memory that the tracker owns, and the record of what it contains.
//   sharing/   Memory and events that the trackers of a job lend to each other.
//   session/   The thread that carries out ckpt's commands.
//   parking/   The thread that gives the memory up and takes it back, with the context left alone.
namespace ckpt::tracker {

struct Tracker {
  explicit Tracker(Status& published) : status(published) {}

  /// Whether a save has GPU memory that it will give back: shadows, which are old copies of the
  /// job's memory, or a context of ckpt's own.
  bool has_shadows() const;
  /// Call it without `mutex`.
  void wait_for_shadows() const;
  /// Drops what was in the GPU's primary context, if that has been destroyed. The caller holds
  /// `contexts_mutex`.
  void forget_if_ended(int gpu);

  /// Frees the doomed blocks and managed memory once their GPUs are idle, unless a graph is being
  /// captured. Returns the driver's code for that wait. Call it without `mutex`.
  int free_doomed();
  /// A handle for another process's allocation. Call it without `mutex`.
  Failure borrow(Handle* handle, Loan loan);

  Status& status;
  Gate gate;
  Preemption preemption{status};

  /// Guards the members below. While the gate is closed, the session may use them without it.
  std::mutex mutex;
  Partners partners{status};
  Borrower borrower{mutex, partners};
  Lender lender{*this};
  Allocations allocations{status, borrower};
  HostMemory host_memory;
  ManagedMemory managed{status};
  SharedEvents events;
  Gpus gpus{status};
  Blocks blocks{allocations, gpus};
  /// Blocks that the job has freed asynchronously or during a graph capture, when the tracker could
  /// not wait for the GPU to finish with them.
  std::vector<Block> doomed;

  /// Keeps the job from destroying a context that the tracker is using. Lock it before `mutex`.
  std::mutex contexts_mutex;
  std::array<std::atomic<std::uint64_t>, kGpusMax> shadow_bytes{};

  Shelves shelves;
  FreeMemory free_memory{*this};
  Tenant tenant{*this};

  /// Locked throughout a session, and while the tenant uses the GPUs. It guards the members below.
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
