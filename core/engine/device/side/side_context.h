#pragma once

#include "core/base/error.h"
#include "core/tracker/memory/owned.h"

namespace ckpt {

/// Throws if a call to the driver in ckpt's own context has failed.
void must_succeed(tracker::Failure failure);

/// What must be free of a GPU that `processes` of the job use, for ckpt to make a context there.
std::uint64_t room_for_side_context(std::uint64_t total_bytes, unsigned processes);

/// Whether the GPU's compute mode does. The driver must be loaded.
bool allows_many_contexts(const std::string& uuid);

/// A context of ckpt's own, with the tracker's kernels, on each GPU on which a process has tracked
/// memory. It works on while the driver has the job's contexts off the card. GPUs go by the job's
/// numbers for them. Any thread may use it.
class SideContext {
 public:
  /// The driver must be loaded. Throws if a GPU has no room, or allows only one context.
  explicit SideContext(const tracker::Status& job);
  /// On that GPU alone, which gets the number 0.
  explicit SideContext(const std::string& uuid);
  SideContext(const SideContext&) = delete;
  SideContext& operator=(const SideContext&) = delete;
  ~SideContext() { release(); }

  tracker::Gpus& gpus() { return gpus_; }
  bool is_on(std::uint32_t gpu) const { return own_numbers_.at(gpu).has_value(); }
  /// The driver's number for the GPU, in this process.
  int own_number_of(std::uint32_t gpu) const { return own_numbers_.at(gpu).value(); }
  /// What the job had left of the GPU once this was made.
  std::uint64_t free_bytes(std::size_t gpu) const { return status_.gpus.at(gpu).free_bytes; }

 private:
  void open(std::size_t gpu, int own_number);
  void release();

  tracker::Status status_;
  tracker::Gpus gpus_{status_};
  std::array<std::optional<int>, tracker::kGpusMax> own_numbers_;
};

}  // namespace ckpt
