#pragma once

#include "core/tracker/blocks.h"
#include "core/tracker/gate.h"
#include "core/tracker/ram_arena.h"
#include "core/tracker/survey.h"

// The library that `ckpt run --track` preloads. It owns the job's big GPU allocations, so that it
// can move their bytes itself and give the memory up. It needs nothing but libc, and is never
// destroyed, since the job may call the driver until its very end.
namespace ckpt::tracker {

struct Tracker {
  explicit Tracker(Status& published) : status(published) {}

  /// Waits until a save has given up the old memory that it is still reading. False if there is
  /// none. Call it without `mutex`.
  bool wait_for_shadows() const;

  Status& status;
  Gate gate;

  /// For the members below. The closed gate does as well.
  std::mutex mutex;
  Allocations allocations{status};
  Gpus gpus{status};
  Blocks blocks{allocations, gpus};
  /// Freed while a graph was being captured, when nothing may wait for the GPU.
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

/// A child of fork starts with a new one.
Tracker& tracker();

}  // namespace ckpt::tracker
