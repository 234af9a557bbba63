#pragma once

#include <atomic>
#include <thread>

#include "core/base/file.h"
#include "core/base/mapping.h"
#include "core/os/memory_reader.h"

namespace ckpt {

/// Keeps the memory of a process after that has ended and been reaped, with no PID and no parent.
/// The kernel frees it once this lets go, or our process dies.
///
/// The kernel keeps an address space for as long as a read of /proc/PID/mem is under way. So a
/// thread starts such a read into a page for which it must wait, by means of a userfaultfd.
class OrphanedMemory {
 public:
  /// Whether the kernel lets us.
  static bool is_possible();

  /// `memory` is /proc/PID/mem of a process that still lives, and has a page at `address`.
  OrphanedMemory(UniqueFd memory, std::uint64_t address);
  OrphanedMemory(const OrphanedMemory&) = delete;
  OrphanedMemory& operator=(const OrphanedMemory&) = delete;
  ~OrphanedMemory();

  /// False if that memory is not there, or no longer. Any thread may call this and the next.
  bool read(std::uint64_t address, MutableBytes into) const {
    return is_held_ && memory_.read(address, into);
  }
  /// Does not wait until the memory is free.
  void let_go() const;

 private:
  const MemoryReader memory_;
  const UniqueFd faults_;
  const Mapping trap_;
  // Any read keeps the memory, so reads that overlap would keep it for as long as they went on.
  mutable std::atomic<bool> is_held_ = true;
  std::thread reader_;
};

}  // namespace ckpt
