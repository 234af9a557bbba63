#include "core/os/remote_call.h"

#include <gtest/gtest.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/base/file.h"

namespace ckpt {
namespace {

// Fills a whole AVX register, says so on `output`, and exits with 0 if it is the same after `input`
// has ended.
[[noreturn]] void hold_vector(int input, int output) {
  const std::array<std::uint64_t, 4> before = {1, 2, 3, 4};
  std::array<std::uint64_t, 4> after{};
  asm volatile(
      "vmovdqu (%[before]), %%ymm7\n"
      "mov $1, %%eax; mov %[output], %%edi; mov %[before], %%rsi; mov $1, %%edx; syscall\n"
      "mov $0, %%eax; mov %[input], %%edi; mov %[after], %%rsi; syscall\n"
      "vmovdqu %%ymm7, (%[after])"
      :
      : [before] "r"(before.data()), [after] "r"(after.data()), [input] "r"(input),
        [output] "r"(output)
      : "rax", "rdi", "rsi", "rdx", "rcx", "r11", "xmm7", "memory");
  ::_exit(before == after ? 0 : 1);
}

TEST(RemoteCall, LeavesVectorRegistersAndTheMemoryBelowTheStackWhole) {
  Pipe go = make_pipe();
  const Pipe ready = make_pipe();
  const pid_t child = ::fork();
  if (child == 0) {
    ::close(go.write_end.get());
    hold_vector(go.read_end.get(), ready.write_end.get());
  }
  std::array<std::byte, 1> sign{};
  read_up_to(ready.read_end.get(), sign, "a pipe");
  {
    Tracee thread(child);
    user_regs_struct registers{};
    thread.request(PTRACE_GETREGS, 0, &registers);
    using Below = std::array<std::uint8_t, 16384>;
    const auto below = [&] { return read_remote<Below>(child, registers.rsp - sizeof(Below)); };
    const Below before = below();
    EXPECT_EQ(RemoteCaller(child, thread).system_call("ask", SYS_getpid, {}), child);
    EXPECT_TRUE(below() == before);
  }
  go.write_end.reset();
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace ckpt
