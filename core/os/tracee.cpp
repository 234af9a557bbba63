#include "core/os/tracee.h"

#include <fmt/core.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

#include "core/base/error.h"
#include "core/base/wait.h"
#include "core/os/procfs.h"

namespace ckpt {
namespace {

constexpr std::chrono::seconds kStopTimeout(30);
constexpr int kSystemCallStop = SIGTRAP | 0x80;

long ptrace_with(int operation, pid_t thread, long data) {
  return ::syscall(SYS_ptrace, operation, thread, 0, data);
}

// The signal that a thread stopped to take, or 0 if it stopped for its tracer.
int signal_to_deliver(int status) {
  return status >> 16 == 0 && WSTOPSIG(status) != kSystemCallStop ? WSTOPSIG(status) : 0;
}

Error timed_out(pid_t thread) {
  return {Outcome::kUndone, fmt::format("thread {} of the job does not respond", thread),
          fmt::format("See what it waits for in /proc/{}/stack, and try again.", thread),
          ErrorId::kInjectionFailed};
}

}  // namespace

Tracee::Tracee(pid_t thread, Fate fate) : thread_(thread) {
  // TRACESYSGOOD also keeps a stop that is pending at our death from becoming a fatal SIGTRAP.
  const long options = PTRACE_O_TRACESYSGOOD | (fate == Fate::kDiesWithUs ? PTRACE_O_EXITKILL : 0);
  if (ptrace_with(PTRACE_SEIZE, thread, options) != 0) {
    const Error error = os_error(fmt::format("attach to thread {}", thread), errno);
    const pid_t tracer = tracer_of(thread);
    if (tracer == 0) throw Error(error);
    throw Error(Outcome::kUndone, fmt::format("thread {} is traced by process {}", thread, tracer),
                "Detach that debugger or profiler.", ErrorId::kJobTraced);
  }
  interrupt();
  // The thread's filter would judge the calls that we make in it. This takes CAP_SYS_ADMIN.
  ptrace_with(PTRACE_SETOPTIONS, thread, options | PTRACE_O_SUSPEND_SECCOMP);
}

Tracee::~Tracee() {
  try {
    if (!stopped_) interrupt();
    // Detaching fails for a thread that was killed meanwhile, which only we can reap.
    if (ptrace_with(PTRACE_DETACH, thread_, 0) != 0) wait_for_stop(Clock::now() + kPollInterval);
  } catch (const std::exception&) {
    // The thread has ended, or goes free when we do.
  }
}

void Tracee::interrupt() {
  const Clock::time_point deadline = Clock::now() + kStopTimeout;
  ptrace_with(PTRACE_INTERRUPT, thread_, 0);
  for (;;) {
    const std::optional<int> status = wait_for_stop(deadline);
    if (!status) throw timed_out(thread_);
    if (signal_to_deliver(*status) == 0) return;
    stopped_ = false;
    ptrace_with(PTRACE_INTERRUPT, thread_, 0);
    ptrace_with(PTRACE_CONT, thread_, signal_to_deliver(*status));
  }
}

std::optional<int> Tracee::wait_for_stop(Clock::time_point deadline) {
  WaitNotice notice(fmt::format("thread {} of the job", thread_));
  const Clock::time_point start = Clock::now();
  do {
    int status = 0;
    const pid_t result = ::waitpid(thread_, &status, __WALL | WNOHANG);
    stopped_ = result > 0 && WIFSTOPPED(status);
    if (stopped_) return status;
    if (result != 0) throw os_error(fmt::format("control thread {}", thread_), ESRCH);
    notice.tick();
    // Most stops come within microseconds, and a sleep is much longer than that.
    if (Clock::now() - start < std::chrono::microseconds(200)) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  } while (Clock::now() < deadline);
  return std::nullopt;
}

void Tracee::run_to_system_call(Clock::time_point deadline) {
  for (int signal = 0;;) {
    stopped_ = false;
    ptrace_with(PTRACE_SYSCALL, thread_, signal);
    const std::optional<int> status = wait_for_stop(deadline);
    if (!status) throw timed_out(thread_);
    if (WSTOPSIG(*status) == kSystemCallStop) return;
    signal = signal_to_deliver(*status);
  }
}

void Tracee::request(int operation, std::uint64_t address, void* data) const {
  if (::syscall(SYS_ptrace, operation, thread_, address, data) < 0) {
    throw os_error(fmt::format("control thread {}", thread_), errno);
  }
}

}  // namespace ckpt
