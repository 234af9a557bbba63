#pragma once

#include <bitset>
#include <optional>

#include "core/tracker/driver.h"
#include "core/tracker/preemption.h"
#include "core/tracker/protocol.h"

namespace ckpt::tracker {

/// The kernels as PTX, ending in a zero byte.
extern "C" [[gnu::visibility("hidden")]] const char ckpt_kernels_ptx[];

/// What the tracker has on one GPU. It works in the primary context, which the CUDA runtime uses,
/// and leaves other contexts to the driver's checkpoint.
struct Gpu {
  void* context = nullptr;
  /// Memory set aside, so that a job that takes all the rest can still be saved and put back.
  Handle reserve = 0;
  std::bitset<kGpusMax> peers;  ///< The GPUs that the job has given access to this one.
  std::array<void*, gpu::kKernels> kernels{};
  void* marker = nullptr;  ///< An event, for mark_work().

  bool has_kernels() const { return kernels.back() != nullptr; }
};

/// Not thread-safe.
class Gpus {
 public:
  Gpus(Status& status, Preemption& preemption) : status_(status), preemption_(preemption) {}

  Gpu& operator[](std::size_t number) { return gpus_[number]; }

  /// Whether the GPU's primary context is active. Sets the reserve aside when it first is.
  bool attach(int number);
  /// The GPU whose primary context `context` is.
  std::optional<int> number_of(void* context);
  /// The same for the calling thread's context.
  std::optional<int> current();
  /// Forgets a primary context that has been destroyed.
  void detach(int number);

  /// Gives the thread a context, for calls to which it does not matter which.
  void enter_any();
  /// Notes the work that the job has queued so far. No graph may be being captured. Changes the
  /// thread's context.
  void mark_work();
  /// Also true if the driver cannot tell.
  bool has_done_marked_work() const;

  /// As far as there is room.
  void take_reserves();
  void release_reserves();
  /// Notes in the status which GPUs these now are, and their memory. Changes the thread's context.
  Failure describe();
  /// While the job has no work. Changes the thread's context.
  Failure restore_preemption();

 private:
  void take_reserve(int number);
  void release_reserve(std::size_t number);

  Status& status_;
  Preemption& preemption_;
  std::array<Gpu, kGpusMax> gpus_{};
};

/// Compiles the kernels for the GPU of `context`, which becomes the thread's.
Failure load_kernels(void* context, std::array<void*, gpu::kKernels>& kernels);

}  // namespace ckpt::tracker
