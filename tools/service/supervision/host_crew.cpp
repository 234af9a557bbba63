#include "tools/service/supervision/host_crew.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>

#include "core/base/log.h"
#include "core/os/subprocess.h"
#include "tools/service/interrupts.h"
#include "tools/service/recovery.h"

namespace ckpt::service {
namespace {

supervisor::Done done_of(Result result) {
  supervisor::Done done{
      .error = result.error,
      .warnings = result.report.warnings,
      .time = std::chrono::ceil<Duration>(std::chrono::duration<double>(result.seconds)),
      .pid = result.report.pid.value_or(0),
      .checked = std::move(result.checked),
      .prospects = std::move(result.prospects)};
  if (result.location) done.snapshot = number_in_series(*result.location);
  for (const PassedOver& one : result.passed_over.value_or(std::vector<PassedOver>()))
    done.damaged.push_back(number_in_series(one.location));
  return done;
}

// One request, and the process that makes it.
class Errand final : public supervisor::Task {
 public:
  Errand(Children& children, Request request, Reporter report,
         WorkersExit exit = WorkersExit::kAwaited, const Restorer& restorer = nullptr)
      : children_(children), request_(std::move(request)), report_(std::move(report)) {
    const pid_t supervisor = ::getpid();
    pid_ = ::fork();
    if (pid_ == 0) make_request(supervisor, exit, restorer);
    if (pid_ < 0) failure_ = os_error("start a process", errno);
    if (pid_ > 0) children_.expect(pid_);
  }

  std::optional<supervisor::Done> poll() override {
    if (pid_ > 0 && !children_.take_status(pid_)) return std::nullopt;
    pid_ = 0;
    Result result = unpack(answer_.text()).value_or(Result{.error = failure_});
    report_(request_.verb, result);
    return done_of(std::move(result));
  }

  void cancel() override {
    if (pid_ > 0 && !std::exchange(is_cancelled_, true)) ::kill(pid_, SIGTERM);
  }

 private:
  // In place of the supervisor's. run() takes a cancellation that has come by then.
  void take_own_signals() const {
    // Any other that is pending was sent to the supervisor's group, before this process left it.
    sigset_t stray;
    sigfillset(&stray);
    sigdelset(&stray, SIGTERM);
    for (const timespec at_once{}; ::sigtimedwait(&stray, nullptr, &at_once) > 0;) continue;

    sigset_t blocked;
    sigemptyset(&blocked);
    if (request_.is<InWorker>()) {
      sigaddset(&blocked, SIGTERM);
    } else {
      interrupt_on(std::array{SIGTERM});
    }
    ignore_signals({SIGPIPE, SIGTTOU, SIGXFSZ});
    ::sigprocmask(SIG_SETMASK, &blocked, nullptr);
  }

  [[noreturn]] void make_request(pid_t supervisor, WorkersExit exit,
                                 const Restorer& restorer) const noexcept {
    // What is sent to the supervisor's group is for the supervisor to decide on.
    ::setpgid(0, 0);
    ::prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (::getppid() != supervisor) std::_Exit(1);
    log::if_fails(log::note, [&] {
      take_own_signals();
      const auto report = [this](const Result& result) { report_(request_.verb, result); };
      const Result result =
          restorer ? restorer(std::get<RestoreJob>(request_.verb)) : run(request_, report, exit);
      if (::getppid() != supervisor) report(result);
      write_all(answer_.fd(), text_bytes(pack(result)), "a result");
    });
    std::_Exit(0);
  }

  Children& children_;
  const Request request_;
  const Reporter report_;
  const OutputCapture answer_;
  // If only the errand is killed, its worker undoes the request. Otherwise the job may be paused.
  Error failure_{request_.is<PausesJob>() ? Outcome::kPaused : Outcome::kUndone,
                 "a process of ckpt's was killed", "See dmesg for an out-of-memory kill.",
                 ErrorId::kWorkerKilled};
  pid_t pid_ = 0;
  bool is_cancelled_ = false;
};

}  // namespace

std::unique_ptr<supervisor::Task> HostCrew::start_chore(Verb verb) {
  Request request{std::move(verb), settings_};
  request.settings.hooks = {};
  request.settings.trace.reset();
  request.settings.metrics_file.reset();
  request.settings.shows_progress = false;
  return std::make_unique<Errand>(
      children_, request,
      [](const Verb& /*verb*/, const Result& result) { log_problems({.report = result.report}); });
}

std::unique_ptr<supervisor::Task> HostCrew::tend(const Writer& writer, const Tending& tending) {
  return start_chore(TendSeries{save_.to, writer, tending});
}

std::unique_ptr<supervisor::Task> HostCrew::check_host() { return start_chore(Check()); }

std::unique_ptr<supervisor::Task> HostCrew::save(const Round& round, bool is_last) {
  SaveJob verb = save_;
  verb.pid = round.job.pid;
  verb.round = round;
  verb.stops_later = save_.stop && !round.writer.has_begun;
  verb.stop = is_last;
  if (!is_last) verb.capture.keep_connections.reset();
  const auto report = [this](const Verb& made, const Result& result) {
    SaveJob save = std::get<SaveJob>(made);
    if (save.round->link->is_called_off()) return;
    save.stop = save.round->link->has_ended_job();
    report_(save, result);
  };
  return std::make_unique<Errand>(children_, Request{verb, settings_}, report, WorkersExit::kLeft);
}

// A server checks a parent itself, and a bucket's is not read.
std::unique_ptr<supervisor::Task> HostCrew::check_parent() {
  if (save_.to.kind != Location::Kind::kDirectory) return nullptr;
  return start_chore(CheckParent{.series = own_snapshots_});
}

std::unique_ptr<supervisor::Task> HostCrew::recover(ProcessId job) {
  return std::make_unique<Errand>(children_, recovery_for({save_, settings_}, job.pid), report_);
}

std::unique_ptr<supervisor::Task> HostCrew::restore(const std::vector<std::uint64_t>& snapshots,
                                                    const std::optional<Seat>& seat) {
  RestoreJob verb;
  verb.from = own_snapshots_;
  if (seat) verb.site = *seat;
  verb.members = snapshots;
  verb.replaces_files = true;
  verb.redirections = {.share_input = true, .shares_output = true};
  return std::make_unique<Errand>(children_, Request{verb, settings_}, report_,
                                  WorkersExit::kAwaited, restorer_);
}

}  // namespace ckpt::service
