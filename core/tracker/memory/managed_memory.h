#pragma once

#include <optional>
#include <vector>

#include "core/tracker/driver.h"
#include "core/tracker/memory/advice.h"
#include "core/tracker/protocol.h"

namespace ckpt::tracker {

/// What cuMemAllocManaged gives. The driver cannot checkpoint its own. Freeing that for a pause
/// would leave a hole under the job's threads, and no call asks for the same address again. So the
/// job gets pinned host memory from the start, which the CPU and the GPUs reach at one address.
/// That stays mapped through every pause, and CRIU saves it, so no command has a step for it.
/// Not thread-safe.
class ManagedMemory {
 public:
  struct Range {
    Address address = 0;
    std::uint64_t bytes = 0;
    void* context = nullptr;
    std::optional<Obstacle> obstacle;  ///< Why the memory is the driver's own, if it is.
    AdviceMap advice;
  };

  /// Each may take one of the process's mappings, of which the kernel allows 65,530 by default.
  static constexpr std::size_t kRangesMax = 16384;

  /// These two call the driver, in the range's context, and need no lock. pin() sets the address,
  /// and fails unless the driver says that the GPUs have the same.
  static bool pin(Range& range);
  static void unpin(const Range& range);

  explicit ManagedMemory(Status& status) : status_(status) {}

  bool is_full() const { return ranges_.size() >= kRangesMax; }
  /// Without what is doomed.
  std::uint64_t pinned_bytes() const { return pinned_bytes_; }
  void add(Range range);
  /// The pinned range that `address` is in, or null.
  Range* find(Address address);
  /// Forgets the driver's own range that starts there, and returns it.
  std::optional<Range> take_drivers(Address address);
  /// The job has freed the pinned range that starts there, and the GPU may still be using it.
  void doom(Address address);
  std::vector<Range> take_doomed();
  /// The memory ends with its context, as the driver's own does.
  void forget_context(void* context);

 private:
  Status& status_;
  std::map<Address, Range> ranges_;
  std::vector<Range> doomed_;
  std::uint64_t pinned_bytes_ = 0;
};

}  // namespace ckpt::tracker
