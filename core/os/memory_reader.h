#pragma once

#include <fcntl.h>
#include <unistd.h>

#include "core/os/procfs.h"

namespace ckpt {

/// Reads another process's memory. It is slower than read_remote, which however makes the kernel
/// give the process its own copy of each page that it shares with a forked one. Any thread may.
class MemoryReader {
 public:
  explicit MemoryReader(pid_t pid) : memory_(try_open(proc_path(pid, "mem"), O_RDONLY)) {}
  /// `memory` is its /proc/PID/mem.
  explicit MemoryReader(UniqueFd memory) : memory_(std::move(memory)) {}

  /// False if the process, or some of that memory, is not there.
  bool read(std::uint64_t address, MutableBytes into) const {
    return ::pread(memory_.get(), into.data(), into.size(), static_cast<off_t>(address)) ==
           std::ssize(into);
  }

 private:
  UniqueFd memory_;
};

}  // namespace ckpt
