#pragma once

#include "core/tracker/tracker.h"

namespace ckpt::tracker {

/// Copies the memory of a running job aside, a part at a time, so that the hash and the payload of
/// each chunk agree whatever the job writes meanwhile. The copy counts as a shadow.
class Sampler {
 public:
  explicit Sampler(Tracker& tracker) : tracker_(tracker) {}
  Sampler(const Sampler&) = delete;
  Sampler& operator=(const Sampler&) = delete;
  ~Sampler() { leave_gpu(); }

  /// Makes `sample` a survey of the copy of some chunks, from number `first` of all that the job
  /// now has. It is empty past their end. Changes the thread's context.
  Failure take(std::uint32_t first, Queues& queues, Survey& sample);

 private:
  Failure enter_gpu(int gpu);
  void leave_gpu();
  Failure copy(std::uint32_t first, Queues& queues, std::uint32_t& count);

  Tracker& tracker_;
  int gpu_ = -1;
  Address scratch_ = 0;
  std::uint32_t capacity_ = 0;  // in chunks
  std::optional<PinnedMemory> tables_;
};

}  // namespace ckpt::tracker
