#pragma once

#include "core/policy/arbiter/sharer.h"

// Who is to give how much, for a job that has just measured its GPUs.
namespace ckpt {

struct Neighbour {
  std::shared_ptr<Sharer> job;
  Sharer::Standing standing;
};

struct Levy {
  struct Due {
    std::shared_ptr<Sharer> job;
    BytesByGpu bytes;
    bool is_idle = false;
  };

  /// Unless it is ready, some of the shortfall is with jobs that keep it for now.
  bool is_ready = true;
  std::vector<Due> dues;
  /// Where all that the others have would not be enough.
  std::set<parking::Uuid> hopeless_gpus;
};

/// Takes only the shortfall, and first from those that have been idle longest. For a claim it also
/// stops the others on its GPUs, with dues of nothing.
Levy levy_for(const Sharer& asker, std::vector<Neighbour> neighbours, Clock::time_point now);

}  // namespace ckpt
