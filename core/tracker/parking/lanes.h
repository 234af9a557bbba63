#pragma once

#include <list>

#include "core/agent/thread.h"
#include "core/tracker/memory/survey.h"
#include "core/tracker/parking/shelves.h"

namespace ckpt::tracker {

/// Moves chunks between the GPUs and the shelves, on a few threads for each GPU. The kernels work
/// on GPU memory alone and copy engines do the rest, because the kernels of two processes take
/// turns, and their copies do not. So one job can leave while another arrives.
class Lanes {
 public:
  enum class Direction { kOut, kIn };

  Lanes(Gpus& gpus, Shelves& shelves, Direction direction)
      : gpus_(gpus), shelves_(shelves), direction_(direction) {}
  Lanes(const Lanes&) = delete;
  Lanes& operator=(const Lanes&) = delete;
  ~Lanes();

  /// Gets ready to move `chunks` of the survey, in the room that the reserves have left. Call it
  /// once. The survey must outlive the lanes.
  Failure open(const Survey& survey, const std::vector<std::uint32_t>& chunks);

  /// Starts on some of those. On its way in, a chunk waits until admit() has let its allocation in.
  /// The last `unattended` of them are queued without a wait between them. That slows the link by a
  /// tenth, but keeps it busy while another thread has the driver's locks.
  void start(const std::vector<std::uint32_t>& chunks, std::size_t unattended = 0);
  /// The survey's first `allocations` have memory.
  void admit(std::size_t allocations) { admitted_ = allocations; }
  /// Waits until the GPUs have been given all that work. Every chunk must have been let in.
  void wait_until_queued();
  /// Waits for the chunks that have been let in, and passes over the others.
  Failure finish();

 private:
  class Lane;
  /// What the lanes of one GPU share.
  struct Crew {
    std::uint32_t gpu = 0;
    Address scratch = 0;
    PinnedMemory host_scratch;  ///< Only if the GPU has no room for it.
    PinnedMemory sizes;
    std::vector<std::uint32_t> chunks;
    std::atomic<std::size_t> next = 0;
  };

  Failure add_crew(std::uint32_t gpu, std::size_t chunks);

  Gpus& gpus_;
  Shelves& shelves_;
  const Direction direction_;
  std::list<Crew> crews_;
  std::vector<Lane*> lanes_;
  const Survey* survey_ = nullptr;
  std::size_t unattended_ = 0;
  std::atomic<std::size_t> admitted_ = 0;
  std::atomic<bool> is_finishing_ = false;
  std::atomic<bool> has_failed_ = false;
};

}  // namespace ckpt::tracker
