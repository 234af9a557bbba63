#pragma once

#include <algorithm>
#include <atomic>
#include <bitset>
#include <optional>
#include <vector>

#include "core/tracker/driver.h"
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
  explicit Gpus(Status& status) : status_(status) {}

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

  /// Whether a GPU other than that one is attached. Any thread may ask.
  bool has_any_but(int number) const {
    return (attached_ & ~(std::uint64_t{1} << static_cast<unsigned>(number))) != 0;
  }
  /// For the contexts from cuCtxCreate.
  void add_context(void* context) { other_contexts_.push_back(context); }
  void forget_context(void* context) { std::erase(other_contexts_, context); }
  bool is_other_context(void* context) const {
    return std::ranges::count(other_contexts_, context) > 0;
  }
  /// Those, and every primary context that is active.
  std::vector<void*> all_contexts() const;

 private:
  void take_reserve(int number);
  void release_reserve(std::size_t number);

  Status& status_;
  std::atomic<std::uint64_t> attached_ = 0;  // a bit for each GPU
  std::vector<void*> other_contexts_;
  std::array<Gpu, kGpusMax> gpus_{};
};

/// Compiles the kernels for the GPU of `context`, which becomes the thread's.
Failure load_kernels(void* context, std::array<void*, gpu::kKernels>& kernels);

}  // namespace ckpt::tracker
