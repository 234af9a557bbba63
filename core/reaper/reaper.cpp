// The top process of a job that `ckpt run --to` has started. It inherits the job's orphans, so that
// a daemon stays within the job, and reaps them. It passes signals on to the command, and ends with
// that one's status. It starts as a subreaper, with every signal blocked and the command as its
// child.

#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdint>

#include "core/reaper/protocol.h"

namespace ckpt::reaper {
namespace {

using Word = std::intptr_t;

Word call(Word number, Word first, Word second = 0, Word third = 0, Word fourth = 0) {
  Word result = number;
  asm volatile("mov %4, %%r10; syscall"
               : "+a"(result)
               : "D"(first), "S"(second), "d"(third), "r"(fourth)
               : "rcx", "r10", "r11", "memory");
  return result;
}

Word address(const void* object) { return reinterpret_cast<Word>(object); }

// The command's status as a shell gives it, or -1 while it runs.
int reap(Word command) {
  int status = 0;
  for (Word ended = 0; (ended = call(SYS_wait4, -1, address(&status), WNOHANG | __WALL)) > 0;) {
    if (ended == command) return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
  }
  return -1;
}

int attend(Word command) {
  const std::uint64_t all_signals = ~std::uint64_t{0};
  siginfo_t info;  // NOLINT(cppcoreguidelines-pro-type-member-init): there is no memset
  for (;;) {
    if (const int status = reap(command); status >= 0) return status;
    const Word signal =
        call(SYS_rt_sigtimedwait, address(&all_signals), address(&info), 0, sizeof all_signals);
    // ckpt stops and continues each process of the job itself, and some are to stay stopped.
    if (signal <= 0 || signal == SIGCHLD || signal == SIGCONT) continue;
    const bool is_for_group = info.si_code == SI_QUEUE && info.si_value.sival_int == kToGroup;
    if (!is_for_group || call(SYS_kill, -command, signal) != 0) call(SYS_kill, command, signal);
  }
}

}  // namespace

extern "C" [[gnu::used]] void reaper_main(const char* const* stack) {
  const char* const* arguments = stack + 1;
  Word command = 0;
  for (const char* digit = arguments[1]; *digit != '\0'; ++digit)
    command = 10 * command + (*digit - '0');
  call(SYS_prctl, PR_SET_NAME, address(kName));
  call(SYS_exit_group, attend(command));
}

}  // namespace ckpt::reaper

// What follows the entry point is never reached from it. ckpt calls into a process by way of those
// two pieces of code, which other programs have from libc.
asm(".pushsection .text\n"
    ".globl _start\n"
    "_start: mov %rsp, %rdi\n"
    "call reaper_main\n"
    "mov $15, %rax; syscall\n"
    "syscall; ret\n"
    ".popsection\n");
