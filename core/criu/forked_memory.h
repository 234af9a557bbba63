#pragma once

#include "core/criu/page_frames.h"
#include "core/os/orphaned_memory.h"
#include "core/pipeline/pipeline.h"

namespace ckpt {

/// The bulk of one process's private memory, as it was when the probe forked the frozen process.
/// The kernel copies a page only when the process writes to it. Any thread may use this.
class ForkedMemory {
 public:
  /// Whether this kernel has what it takes, and forking the process would leave no trace.
  static bool can_fork(pid_t pid);

  /// From /proc/PID/mem and pagemap of the fork of `pid`, while both are frozen.
  ForkedMemory(Pipeline& pipeline, pid_t pid, UniqueFd memory, UniqueFd pagemap);

  /// Ascending, and made of whole windows. They have only readable, private and anonymous memory
  /// that a fork inherits. If there are none, nothing else here may be called.
  const std::vector<AddressRange>& ranges() const { return ranges_; }
  /// The pages within them that CRIU would have dumped, ascending.
  const std::vector<AddressRange>& pages() const { return pages_; }

  /// Fills `into` with the first of the window's pages. False after let_go().
  bool read(const PageWindow& window, MutableBytes into) const;
  /// Where the window's pages are in RAM; 0 for one that is not. The kernel may move them.
  page_frames::Entries frames(std::uint64_t address) const;
  void let_go() const { memory_->let_go(); }

 private:
  const UniqueFd pagemap_;
  std::vector<AddressRange> ranges_;
  std::vector<AddressRange> pages_;
  std::optional<OrphanedMemory> memory_;
};

}  // namespace ckpt
