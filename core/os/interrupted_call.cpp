#include "core/os/interrupted_call.h"

#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/user.h>

#include <algorithm>
#include <array>

#include "core/os/remote_memory.h"
#include "core/os/tracee.h"

namespace ckpt {
namespace {

constexpr std::uint16_t kSyscallInstruction = 0x050f;
// What the kernel leaves in an interrupted thread's rax. Without a handler, both start it again.
constexpr std::int64_t kRestartIfAsked = -512;  // ERESTARTSYS, which heeds SA_RESTART
constexpr std::int64_t kFailIfHandled = -514;   // ERESTARTNOHAND

constexpr std::array kRestartable = {SYS_read,    SYS_readv, SYS_recvfrom, SYS_recvmsg, SYS_accept,
                                     SYS_accept4, SYS_wait4, SYS_waitid,   SYS_futex,   SYS_flock};
constexpr std::array kNeverRestarted = {
    SYS_pause,         SYS_select,          SYS_pselect6,    SYS_poll,
    SYS_rt_sigsuspend, SYS_ppoll,           SYS_epoll_wait,  SYS_epoll_pwait,
    SYS_nanosleep,     SYS_clock_nanosleep, SYS_semop,       SYS_semtimedop,
    SYS_epoll_pwait2,  SYS_rt_sigtimedwait, SYS_io_getevents};

}  // namespace

void reenter_waiting_call(pid_t thread) {
  const Tracee tracee(thread);
  user_regs_struct registers{};
  tracee.request(PTRACE_GETREGS, 0, &registers);
  const auto call = static_cast<std::int64_t>(registers.rax);
  const bool is_restartable = std::ranges::count(kRestartable, call) > 0;
  if ((!is_restartable && std::ranges::count(kNeverRestarted, call) == 0) ||
      read_remote<std::uint16_t>(thread, registers.rip) != kSyscallInstruction)
    return;
  registers.orig_rax = registers.rax;
  registers.rax = static_cast<std::uint64_t>(is_restartable ? kRestartIfAsked : kFailIfHandled);
  registers.rip += sizeof kSyscallInstruction;
  tracee.request(PTRACE_SETREGS, 0, &registers);
}

}  // namespace ckpt
