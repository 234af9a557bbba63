#pragma once

#include "core/tracker/parking/lanes.h"
#include "core/tracker/parking/protocol.h"

// Parks tracked memory and wakes it. The gate must be closed, the job's GPU work finished, and the
// kernels loaded. Each allocation is parked or not as a whole, so a failure leaves nothing to undo.
namespace ckpt::tracker {

struct Tracker;

/// Gives the reserves up for its life, since a move may find the GPU full.
class FreedReserves {
 public:
  explicit FreedReserves(Gpus& gpus) : gpus_(gpus) { gpus.release_reserves(); }
  FreedReserves(const FreedReserves&) = delete;
  FreedReserves& operator=(const FreedReserves&) = delete;
  ~FreedReserves() { gpus_.take_reserves(); }

 private:
  Gpus& gpus_;
};

class Departure {
 public:
  explicit Departure(Tracker& tracker);

  /// Chooses the allocations that cost least to move out and back, and takes what it needs of the
  /// GPU. Memory that other processes may use stays.
  Failure plan(const parking::Order& order);
  /// Frees them a few at a time, so that another job can take each as it comes.
  Failure carry_out();

 private:
  struct Leaver {
    std::uint32_t allocation;
    std::vector<std::uint32_t> new_chunks;
  };

  Failure free_wave(std::span<const Leaver> wave);

  Tracker& tracker_;
  const FreedReserves reserves_;
  Survey survey_;
  std::vector<Leaver> leavers_;
  Lanes lanes_;
};

/// Brings back what there is room for, and checks it. When the GPU is full it waits for memory,
/// until `socket` has something to read. With -1 it does not wait.
Failure wake_parked(Tracker& tracker, int socket);

/// Keeps only what the parked memory needs, and nothing pinned, for a checkpoint.
void shed_shelves(Tracker& tracker);

}  // namespace ckpt::tracker
