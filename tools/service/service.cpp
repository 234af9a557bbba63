#include "tools/service/service.h"

#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>

#include "core/base/log.h"
#include "core/os/host.h"
#include "core/os/oom_victim.h"
#include "tools/service/execute.h"
#include "tools/service/guardian.h"
#include "tools/service/interrupts.h"
#include "tools/service/metrics_file.h"
#include "tools/service/recovery.h"

namespace ckpt::service {
namespace {

std::vector<int> forwarded_signals() {
  std::vector<int> signals = {SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2};
  struct sigaction hangup {};
  ::sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) signals.push_back(SIGHUP);  // not under nohup
  return signals;
}

sigset_t awaited_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGCHLD);
  for (const int signal : forwarded_signals()) sigaddset(&signals, signal);
  return signals;
}

void detach_from(pid_t foreground) {
  // A group of its own keeps the terminal's signals, and a supervisor's kill of the group, away.
  ::setpgid(0, 0);
  interrupt_worker_on(forwarded_signals(), foreground);
  ignore_signals({SIGPIPE, SIGTTOU, SIGTTIN, SIGTSTP, SIGXFSZ});
  const sigset_t signals = awaited_signals();
  ::sigprocmask(SIG_UNBLOCK, &signals, nullptr);
  ::prctl(PR_SET_PDEATHSIG, SIGTERM);
  if (::getppid() != foreground) interrupts().request();
}

// Passes signals on to `child`, notes the last in `last_signal`, and reaps any orphans. Returns the
// child's wait status. It returns nothing once `is_done`, or if no signal comes within `patience`.
std::optional<int> wait_for(pid_t child, int& last_signal, const std::function<bool()>& is_done,
                            const timespec* patience = nullptr) {
  const sigset_t signals = awaited_signals();
  for (;;) {
    int status = 0;
    pid_t ended = 0;
    while ((ended = ::waitpid(-1, &status, WNOHANG)) > 0) {
      if (ended == child) return status;
    }
    if (ended < 0 || (is_done && is_done())) return std::nullopt;
    const int signal = ::sigtimedwait(&signals, nullptr, patience);
    if (signal < 0 && errno == EAGAIN) return std::nullopt;
    if (signal <= 0 || signal == SIGCHLD) continue;
    ::kill(child, signal);
    last_signal = signal;
  }
}

// The size goes first, and then a signal, since the foreground is waiting for signals and the
// result may not fit in the pipe. False if the foreground has gone.
bool send_result(const Result& result, int pipe, pid_t foreground) {
  const std::string packed = pack(result);
  try {
    write_all(pipe, bytes_of(packed.size()), "a result");
    if (::getppid() == foreground) ::kill(foreground, SIGCHLD);
    write_all(pipe, text_bytes(packed), "a result");
    return true;
  } catch (const Error&) {
    return false;
  }
}

std::optional<Result> receive_result(int pipe) {
  std::size_t size = 0;
  if (read_up_to(pipe, std::as_writable_bytes(std::span(&size, 1)), "a result") != sizeof size)
    return std::nullopt;
  std::string packed(size + 1, '\0');
  const std::size_t got = read_up_to(pipe, std::as_writable_bytes(std::span(packed)), "a result");
  return unpack(std::string_view(packed).substr(0, std::min(size, got)));
}

// Nothing if the worker died before it had a result.
std::optional<Result> in_worker(const ReportInstead& report_instead, WorkersExit exit, int& signal,
                                const std::optional<Guardian>& guardian,
                                const std::function<Result()>& work) {
  Pipe pipe = make_pipe();
  const pid_t foreground = ::getpid();
  const pid_t worker = ::fork();
  if (worker < 0) throw os_error("start a worker", errno);
  if (worker == 0) {
    try {
      pipe.read_end.reset();
      detach_from(foreground);
      const Result result = work();
      if (guardian) guardian->dismiss();
      if (!send_result(result, pipe.write_end.get(), foreground)) report_instead(result);
    } catch (...) {
      std::_Exit(1);  // as if killed: a fork must not return to its parent's caller
    }
    // Whoever reads the command's output need not wait for this process's exit. The last byte
    // says that its streams are closed.
    for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) ::close(fd);
    // No exit handlers: a thread may still be blocked in the driver.
    std::_Exit(::write(pipe.write_end.get(), "", 1) == 1 ? 0 : 1);
  }
  pipe.write_end.reset();
  const auto has_answered = [&] {
    int bytes = 0;
    return ::ioctl(pipe.read_end.get(), FIONREAD, &bytes) == 0 && bytes > 0;
  };
  const bool has_ended = wait_for(worker, signal, has_answered).has_value();
  std::optional<Result> result = receive_result(pipe.read_end.get());
  constexpr timespec kMoment{0, 10'000'000};
  if (!has_ended)
    wait_for(worker, signal, nullptr, result && exit == WorkersExit::kLeft ? &kMoment : nullptr);
  return result;
}

// A job that is suspended was so before the command, or is so by its wish.
void recover_from_dead_cgroup(const Request& interrupted) {
  const std::optional<Journal> journal = JournalStore().find(interrupted.pid().value());
  if (journal && journal->state != JobState::kSuspended)
    recover_from_dead_worker(interrupted, false);
}

Result run_in_worker(const Request& request, const ReportInstead& report_instead,
                     WorkersExit exit) {
  const sigset_t signals = awaited_signals();
  ::sigprocmask(SIG_BLOCK, &signals, nullptr);
  static_cast<void>(std::signal(SIGCHLD, SIG_DFL));
  int signal = 0;
  const std::uint64_t earlier_kills = out_of_memory_kills();
  std::optional<Guardian> guardian;
  if (const std::optional<pid_t> job = request.pid())
    guardian.emplace(*job, [&] { recover_from_dead_cgroup(request); });
  std::optional<Result> result = in_worker(report_instead, exit, signal, guardian, [&] {
    if (request.is<PausesJob>()) volunteer_as_oom_victim();
    return execute(request);
  });
  if (!result) {
    result = in_worker(report_instead, exit, signal, guardian, [&] {
      return recover_from_dead_worker(request, out_of_memory_kills() != earlier_kills);
    });
  }
  if (!result) {
    if (guardian) guardian->dismiss();
    result = {.error = Error(Outcome::kPaused, "ckpt's worker was killed twice",
                             "Run `ckpt recover --pid PID`.", ErrorId::kWorkerKilled)};
    record_metrics(request, *result);
  }
  result->signal = signal;
  return *result;
}

}  // namespace

Result run(const Request& request, const ReportInstead& report_instead, WorkersExit exit) {
  // It selects GPUs for jobs. ckpt must see all that any job uses.
  ::unsetenv("CUDA_VISIBLE_DEVICES");
  try {
    request.validate();
    return request.is<InWorker>() ? run_in_worker(request, report_instead, exit) : execute(request);
  } catch (...) {
    return {.error = current_error()};
  }
}

std::optional<int> await_child(pid_t child) {
  int signal = 0;
  return wait_for(child, signal, nullptr);
}

}  // namespace ckpt::service
