#pragma once

#include <sys/user.h>

#include <initializer_list>
#include <string_view>
#include <vector>

#include "core/os/remote_memory.h"
#include "core/os/tracee.h"

namespace ckpt {

/// Calls functions on a thread of another process, in a way that survives our own death at any
/// point: a call looks like a signal handler, so when it returns, the kernel puts the thread back
/// as it was without our help.
class RemoteCaller {
 public:
  /// Throws if the process uses a shadow stack.
  RemoteCaller(pid_t pid, Tracee& thread);
  RemoteCaller(const RemoteCaller&) = delete;
  RemoteCaller& operator=(const RemoteCaller&) = delete;
  /// Puts back what it has written over. Below a small stack, such as Go's, lies other data.
  ~RemoteCaller();

  /// The address of a function of libc or libdl.
  std::uint64_t libc_function(std::string_view name) const;

  /// Copies `bytes` to the thread's stack and returns their address, which is good, also for
  /// reading results, for as long as this object lives.
  std::uint64_t push(Bytes bytes);

  /// Runs `function` with up to six arguments. Its return value is lost.
  void call(std::uint64_t function, std::initializer_list<std::uint64_t> arguments);
  /// Makes a system call with up to six arguments, and returns its result. Throws, naming
  /// `purpose`, if it fails.
  std::uint64_t system_call(const char* purpose, long number,
                            std::initializer_list<std::uint64_t> arguments);

 private:
  void write_over(std::uint64_t address, Bytes bytes);
  std::uint64_t write_signal_frame(const user_regs_struct& registers);
  /// Returns the result of the last system call that `code` made.
  std::int64_t run(std::uint64_t code, std::uint64_t rax, std::vector<std::uint64_t> arguments);

  pid_t pid_;
  Tracee& thread_;
  std::uint64_t sigreturn_ = 0;
  std::uint64_t syscall_ = 0;
  std::uint64_t stack_top_ = 0;
  std::vector<std::pair<std::uint64_t, std::vector<std::byte>>> covered_;
  bool is_within_call_ = false;
};

}  // namespace ckpt
