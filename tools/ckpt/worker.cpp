#include "tools/ckpt/worker.h"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>

#include "core/base/log.h"
#include "core/job/verbs/recover.h"
#include "core/os/host.h"
#include "core/os/oom_victim.h"
#include "core/os/subprocess.h"
#include "tools/ckpt/execute.h"
#include "tools/ckpt/guardian.h"
#include "tools/ckpt/interrupts.h"
#include "tools/ckpt/metrics_file.h"
#include "tools/ckpt/supervisor.h"

namespace ckpt {
namespace {

constexpr int kOwnFailureUnderWait = 125;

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

// Passes signals on to `child` until it ends, reaps any orphans, and returns its wait status.
// It gives up once `is_done` holds and the child has had a moment to end.
int wait_for(pid_t child, int* last_signal = nullptr,
             const std::function<bool()>& is_done = nullptr) {
  constexpr timespec kMoment{0, 10'000'000};
  const sigset_t signals = awaited_signals();
  for (;;) {
    int status = 0;
    pid_t ended = 0;
    while ((ended = ::waitpid(-1, &status, WNOHANG)) > 0) {
      if (ended == child) return status;
    }
    if (ended < 0) return W_EXITCODE(kOwnFailureUnderWait, 0);
    const int signal = ::sigtimedwait(&signals, nullptr, is_done && is_done() ? &kMoment : nullptr);
    if (signal < 0 && errno == EAGAIN) return 0;
    if (signal <= 0 || signal == SIGCHLD) continue;
    ::kill(child, signal);
    if (last_signal != nullptr) *last_signal = signal;
  }
}

// The last process to leave a GPU spends 50 to 150 ms of its exit in the driver. Neither the
// command nor whoever reads its output need wait for that.
void say_done(int pipe, pid_t foreground) {
  static_cast<void>(std::fflush(nullptr));
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) ::close(fd);
  if (::write(pipe, "", 1) == 1 && ::getppid() == foreground) ::kill(foreground, SIGCHLD);
}

bool has_said_done(int pipe) {
  int bytes = 0;
  return ::ioctl(pipe, FIONREAD, &bytes) == 0 && bytes > static_cast<int>(sizeof(Verdict));
}

// Nothing if the worker died before it had a result.
template <typename Work>
std::optional<Verdict> in_worker(const Invocation& invocation, WorkersExit exit, int& signal,
                                 const std::optional<Guardian>& guardian, Work work) {
  Pipe pipe = make_pipe();
  const pid_t foreground = ::getpid();
  const pid_t worker = ::fork();
  if (worker < 0) throw os_error("start a worker", errno);
  if (worker == 0) {
    detach_from(foreground);
    const Result result = work();
    if (guardian) guardian->dismiss();
    // Sent before the result is printed, so that no second worker prints another.
    Verdict verdict{result.exit_code(),
                    result.report.pid.value_or(0),
                    {},
                    result.after_status.value_or(0) != 0};
    if (result.error) verdict.error_id = result.error->id();
    const bool sent = ::write(pipe.write_end.get(), &verdict, sizeof verdict) == sizeof verdict;
    if (sent) print(result, invocation.output);
    if (sent && exit == WorkersExit::kLeft) say_done(pipe.write_end.get(), foreground);
    // No exit handlers: a thread may still be blocked in the driver.
    std::_Exit(sent ? 0 : 1);
  }
  pipe.write_end.reset();
  wait_for(worker, &signal, [&] { return has_said_done(pipe.read_end.get()); });
  Verdict verdict;
  if (::read(pipe.read_end.get(), &verdict, sizeof verdict) != sizeof verdict) return std::nullopt;
  return verdict;
}

// Such a command can be undone if its worker dies. The others are the job's way back.
bool takes_a_running_job(std::string_view command) {
  return command == "save" || command == "suspend" || command == "migrate";
}

// The job that the dead worker had in hand, if it got that far.
std::optional<pid_t> job_of(const Invocation& invocation) {
  if (invocation.arguments.pid) return invocation.arguments.pid;
  if (invocation.command.name != std::string_view("restore")) return std::nullopt;
  return find_interrupted_restore(JournalStore(), invocation.arguments.from->directory);
}

Result recover_from_dead_worker(const Invocation& interrupted, bool was_memory_short) {
  // Only "probably", since the kernel's count of such kills is the whole host's.
  const std::string cause = was_memory_short
                                ? "ckpt's worker was killed, probably for lack of memory"
                                : "ckpt's worker was killed";
  const Error undone(
      Outcome::kUndone, cause + "; the command was undone",
      was_memory_short
          ? "Free memory, or raise the limit of ckpt's cgroup, and run the command again."
          : "See dmesg for an out-of-memory kill, and run the command again.",
      ErrorId::kWorkerKilled);
  Invocation invocation = interrupted;
  invocation.command = recover_command();

  invocation.trace.reset();
  invocation.hooks = {};
  invocation.arguments.metrics_file.reset();
  invocation.arguments.pid = job_of(interrupted);
  invocation.arguments.force = false;
  const std::string_view command = interrupted.command.name;
  // That directory is unfinished, and `recover` would take it for a good copy.
  if (command == "suspend") invocation.arguments.path.reset();
  if (!invocation.arguments.pid) return {.error = undone};

  log::note(cause + "; recovering the job");
  Result result = execute(invocation);
  if (command == "restore") {
    result.text = fmt::format("{}\n", result.report.pid.value_or(0));
    result.text_is_commentary = false;
    if (result.error && result.error->outcome() != Outcome::kPaused) result.error = undone;
  } else if (!result.error && !result.report.peer && command != "resume" && command != "recover") {
    result.error = undone;
  } else if (result.error && result.error->outcome() == Outcome::kRefused && command == "migrate") {
    result.error = Error(Outcome::kUnknown, cause + ", and the job is no longer here",
                         "The log of the peer's server says whether it runs there.",
                         ErrorId::kMigrationInDoubt);
  } else if (result.error && result.error->outcome() == Outcome::kRefused &&
             interrupted.arguments.stop &&
             !is_alive(process_status(*invocation.arguments.pid).value_or(ProcessStatus()).id)) {
    result.error =
        Error(Outcome::kDied, cause + ", and the job is gone",
              "If `ckpt verify` finds the snapshot intact, restore it.", ErrorId::kJobDied);
  }
  record_metrics(interrupted, result);
  result.after_status = interrupted.hooks.run_after(interrupted.command.name, {}, result);
  return result;
}

// A job that is suspended was so before the command, or is so by its wish.
void recover_from_dead_cgroup(const Invocation& interrupted) {
  const std::optional<Journal> journal = JournalStore().find(interrupted.arguments.pid.value());
  if (journal && journal->state != JobState::kSuspended)
    recover_from_dead_worker(interrupted, false);
}

// The job itself, or the first process of its PID namespace.
pid_t our_child_above(pid_t job) {
  const pid_t parent = process_status(job).value_or(ProcessStatus()).parent;
  if (parent != 0) return parent == ::getpid() ? job : parent;
  const std::vector<pid_t> tree = process_tree(::getpid());
  return tree.size() > 1 ? tree[1] : job;
}

}  // namespace

Verdict run_once_in_worker(const Invocation& invocation, WorkersExit exit) {
  const sigset_t signals = awaited_signals();
  ::sigprocmask(SIG_BLOCK, &signals, nullptr);
  static_cast<void>(std::signal(SIGCHLD, SIG_DFL));
  int signal = 0;
  const std::uint64_t earlier_kills = out_of_memory_kills();
  std::optional<Guardian> guardian;
  if (const std::optional<pid_t> job = invocation.arguments.pid)
    guardian.emplace(*job, [&] { recover_from_dead_cgroup(invocation); });
  std::optional<Verdict> verdict = in_worker(invocation, exit, signal, guardian, [&] {
    if (takes_a_running_job(invocation.command.name)) volunteer_as_oom_victim();
    return execute(invocation);
  });
  if (!verdict) {
    verdict = in_worker(invocation, exit, signal, guardian, [&] {
      return recover_from_dead_worker(invocation, out_of_memory_kills() != earlier_kills);
    });
  }
  if (!verdict) {
    if (guardian) guardian->dismiss();
    const Result result{.error = Error(Outcome::kPaused, "ckpt's worker was killed twice",
                                       "Run `ckpt recover --pid PID`.", ErrorId::kWorkerKilled)};
    record_metrics(invocation, result);
    print(result, invocation.output);
    verdict = {result.exit_code()};
  }
  verdict->signal = signal;
  return *verdict;
}

int await_interruption(Duration patience) {
  sigset_t signals = awaited_signals();
  sigdelset(&signals, SIGCHLD);
  const timespec timeout{patience.count() / 1000, patience.count() % 1000 * 1'000'000};
  return std::max(0, ::sigtimedwait(&signals, nullptr, &timeout));
}

int run_in_worker(const Invocation& invocation) {
  const bool wait = invocation.arguments.wait;
  if (wait) ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  // A restored job gets its final parent only when the worker has gone.
  const bool restores = invocation.command.name == std::string_view("restore");
  const Verdict verdict =
      run_once_in_worker(invocation, restores ? WorkersExit::kAwaited : WorkersExit::kLeft);
  if (verdict.exit_code == 0 && restores && !invocation.arguments.arrival) {
    tell_supervisor(
        (wait ? "" : fmt::format("MAINPID={}\n", verdict.job)) +
        (verdict.has_failed_after ? "STATUS=The --after command failed\n" : "READY=1\n"));
  }
  if (!wait) return verdict.exit_code;
  // It came too late for the worker to act on.
  if (verdict.exit_code == 0 && verdict.signal != 0) ::kill(verdict.job, verdict.signal);
  return verdict.exit_code == 0 ? shell_status(wait_for(our_child_above(verdict.job)))
                                : kOwnFailureUnderWait;
}

}  // namespace ckpt
