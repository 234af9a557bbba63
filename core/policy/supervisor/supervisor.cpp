#include "core/policy/supervisor/supervisor.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/base/log.h"
#include "core/policy/supervisor/rounds.h"

namespace ckpt::supervisor {
namespace {

using enum Ending::Kind;

// A scheduler that signals each process in turn may reach the job well before us.
constexpr Duration kNoticeLagMax(200);

// A series that would never get a snapshot must not look as if it protected the job.
bool is_mistake(const Error& error) {
  constexpr std::array kIds = {
      ErrorId::kBadCertificate, ErrorId::kBadCredentials, ErrorId::kBadSetting,
      ErrorId::kKeyNeeded,      ErrorId::kNoBucket,       ErrorId::kNoCredentials,
      ErrorId::kNotEncrypted,   ErrorId::kWrongKey,       ErrorId::kWrongRegion,
      ErrorId::kBadKey,         ErrorId::kBadPath,        ErrorId::kDestinationTaken,
      ErrorId::kNoPrivileges,   ErrorId::kNotPermitted,   ErrorId::kPeerMismatch,
      ErrorId::kTooBig,         ErrorId::kUntrusted,      ErrorId::kVersionMismatch,
      ErrorId::kWrongJob,       ErrorId::kNoTrial};
  // Where the job is in use, the error names its process. Otherwise the series is.
  const bool has_rival = error.id() == ErrorId::kInUse && error.causes()[0].pid == 0;
  return error.outcome() == Outcome::kUsage || error.outcome() == Outcome::kDamaged ||
         (error.outcome() == Outcome::kRefused &&
          (has_rival || std::ranges::count(kIds, error.id()) > 0));
}

std::string cause_of(const Call& call) {
  return call.signal != 0 ? signal_name(call.signal) : "a request";
}

Ending quit_at(const Call& call) {
  log::event(fmt::format("the series ends at {}", cause_of(call)));
  return {.kind = kQuit, .call = call};
}

Writer writer_for(const Plan& plan) {
  Writer writer = Writer::here(plan.lease_term, plan.is_fresh);
  writer.invitation = plan.invitation;
  return writer;
}

// What both kinds of supervisor do.
class Supervisor {
 protected:
  Supervisor(const Plan& plan, Crew& crew, Bell& bell)
      : plan_(plan), crew_(crew), vigil_(crew, bell, writer_for(plan)) {}

  bool has_notice() const { return vigil_.call() && vigil_.call()->kind == Call::Kind::kNotice; }

  // For a job that has ended by itself, as it seems.
  bool was_notice_first() {
    if (plan_.expects_notice) vigil_.listen(kNoticeLagMax);
    return has_notice();
  }

  std::optional<Error> answer_notice(Rounds& rounds) {
    log::event(fmt::format("notice by {}: the job is to end with a last snapshot",
                           cause_of(*vigil_.call())));
    return rounds.save_last();
  }

  Ending no_last_snapshot(const std::optional<Error>& cause) const {
    const bool has_died =
        !cause || cause->outcome() == Outcome::kDied || cause->id() == ErrorId::kNoProcess;
    const std::optional<std::uint64_t> newest = vigil_.newest();
    return {.kind = kNoLastSnapshot,
            .error = Error(
                Outcome::kDied,
                fmt::format("there is no last snapshot: {}; {}",
                            has_died ? "the job ended before it could be saved" : cause->what(),
                            newest ? fmt::format("its work since snapshot {} is lost", *newest)
                                   : "this run has not saved it at all"),
                has_died ? "Have the notice sent to ckpt alone: with KillMode=mixed under systemd, "
                           "and with --signal=B:TERM@SECONDS under Slurm."
                         : cause->remedy(),
                ErrorId::kNoLastSnapshot)};
  }

  Ending quit() const { return quit_at(*vigil_.call()); }

  // Without this, the next writer only has to wait for a lease's term.
  void close(const Closing& closing = {}) {
    if (vigil_.ousting()) return;
    const std::optional<Error> error = vigil_.close(closing).error;
    if (!error || !vigil_.writer().has_begun) return;
    log::warning(fmt::format("{}: {}",
                             closing.is_finished
                                 ? "the series does not know that its job has finished, and would "
                                   "run it again"
                                 : "the series' lease could not be given up",
                             error->what()),
                 error->remedy());
  }

  const Plan& plan_;
  Crew& crew_;
  Vigil vigil_;
};

class Attendant final : Supervisor {
 public:
  Attendant(const Plan& plan, Crew& crew, Bell& bell, ProcessId job)
      : Supervisor(plan, crew, bell), job_(job) {}

  Ending run() {
    vigil_.watch(job_, std::nullopt);
    Ending ending = save_until_end();
    close();
    return ending;
  }

 private:
  Ending save_until_end() {
    while (!vigil_.has_news()) {
      const std::optional<Error> error = rounds_.save().error;
      if (error &&
          ((!vigil_.newest() && is_mistake(*error)) || error->id() == ErrorId::kLeaseLost)) {
        log::event("the series ends, since it cannot protect the job");
        return {.error = error, .is_reported = true};
      }
      rounds_.pass_interval();
    }
    if (vigil_.ousting()) return {.error = vigil_.ousting()};
    if (!is_viable(job_) && !was_notice_first()) {
      log::event("the series ends: the job has ended");
      return {kJobEnded};
    }
    if (!has_notice()) return rounds_.is_paused() ? quit_while_paused() : quit();
    const std::optional<Error> error = answer_notice(rounds_);
    if (!error) return saved_at_notice();
    if (!is_viable(job_)) return no_last_snapshot(std::nullopt);
    log::event("the series ends without a last snapshot, and the job has not been ended");
    return {.kind = kNoLastSnapshot, .error = error, .is_reported = true};
  }

  Ending quit_while_paused() const {
    quit();
    return {.error = Error(Outcome::kPaused, "a save has left the job paused",
                           fmt::format("Run `ckpt recover --pid {}`.", job_.pid),
                           ErrorId::kJobUnfinished)};
  }

  const ProcessId job_;
  Rounds rounds_{plan_, crew_, vigil_, job_};
};

class Parent final : Supervisor {
 public:
  Parent(const Plan& plan, Crew& crew, Bell& bell, Ward& ward)
      : Supervisor(plan, crew, bell), ward_(ward) {}

  Ending run() {
    std::optional<Ending> ending = launch();
    if (!ending) ending = save_until_end();
    close(closing_);
    return *ending;
  }

 private:
  // Nothing once the job runs.
  std::optional<Ending> launch() {
    const Done opened = tend(Opening{ward_.command(), plan_.is_fresh});
    if (auto ending = obstacle(opened)) return ending;
    vigil_.note_predecessor(opened.prospects.writer);
    if (opened.prospects.is_finished) return was_finished();
    return opened.prospects.candidates.empty() ? start() : restore(opened.prospects.candidates);
  }

  std::optional<Ending> start() {
    // The first save may be hours away.
    if (auto ending = obstacle(vigil_.await_unless_news(*crew_.check_host()))) return ending;
    if (auto ending = obstacle(tend(Beginning{ward_.command()}))) return ending;
    vigil_.note_beginning();
    log::event("starting the job from nothing");
    vigil_.watch(job_ = ward_.start(), std::nullopt);
    return std::nullopt;
  }

  std::optional<Ending> restore(const std::vector<std::uint64_t>& candidates) {
    const Done restored = vigil_.await_unless_news(*crew_.restore(candidates, std::nullopt));
    if (restored.error) {
      std::optional<Ending> ending = obstacle(restored);
      ending->is_reported = true;
      return ending;
    }
    job_ = ward_.adopt(restored.pid);
    origin_ = restored.snapshot;
    // If this fails, the first save does it.
    const Beginning beginning{ward_.command(), origin_, restored.damaged};
    const std::optional<Error> error = vigil_.await(*crew_.tend(vigil_.writer(), beginning)).error;
    if (error && error->id() == ErrorId::kInUse && error->outcome() == Outcome::kRefused)
      return give_way(*error);
    if (!error) vigil_.note_beginning();
    vigil_.watch(job_, origin_);
    return std::nullopt;
  }

  Done tend(const Tending& tending) {
    return vigil_.await_unless_news(*crew_.tend(vigil_.writer(), tending));
  }

  // What keeps a job from being launched, after the step that is `done`.
  std::optional<Ending> obstacle(const Done& done) const {
    if (vigil_.call()) return ending_before_job(*vigil_.call());
    return done.error ? std::optional(Ending{.error = done.error}) : std::nullopt;
  }

  Ending save_until_end() {
    Rounds rounds(plan_, crew_, vigil_, job_);
    std::optional<Error> failure;                // of the last snapshot that a notice has asked for
    bool may_have_heard = plan_.expects_notice;  // of that notice
    for (;;) {
      rounds.pass_interval();
      if (!vigil_.has_news()) rounds.save();
      if (vigil_.ousting() && is_same_job_taken_over(*vigil_.ousting())) return stand_by();
      if (vigil_.ousting()) return give_way(*vigil_.ousting());
      if (!is_viable(job_) && !rounds.has_last()) break;
      if (vigil_.call() && !has_notice()) return quit();
      if (!has_notice()) continue;
      failure = answer_notice(rounds);
      if (!failure) {
        ward_.end();
        return saved_at_notice();
      }
      if (!is_viable(job_) || vigil_.ousting()) continue;
      log::event("the job could not be saved, and so gets the notice itself");
      vigil_.forget_call();
      ward_.pass_notice();
      may_have_heard = true;
    }
    // A job that ends at a notice may well exit with 0, and has not finished.
    const bool had_notice = failure || was_notice_first();
    // No other writer may start a second copy of a job that is still finishing.
    ward_.await_other_parts([this] { vigil_.renew_lease(); });
    const int status = ward_.end();
    return had_notice && (may_have_heard || status != 0) ? no_last_snapshot(failure)
                                                         : job_ended(status);
  }

  Ending job_ended(int status) {
    // One that is told to end may well exit with 0, and has neither finished nor crashed.
    const bool is_own_end = !ward_.was_told_to_end(status);
    closing_.is_finished = is_own_end && status == 0;
    if (is_own_end && status != 0) closing_.crashed_from = origin_;
    log::event(closing_.is_finished
                   ? "the series ends: the job has finished"
                   : fmt::format("the series ends: the job has exited with {}", status));
    return {kJobEnded, status};
  }

  // Another command saves this very job now, so there is no second copy.
  Ending stand_by() {
    log::event(fmt::format("{}, so this one only waits for the job", vigil_.ousting()->what()));
    while (is_viable(job_)) {
      vigil_.listen(kNoticeLagMax);
      if (!vigil_.call()) continue;
      vigil_.forget_call();
      ward_.pass_notice();
    }
    return {kJobEnded, ward_.end()};
  }

  // Two copies would write to the same files, and only the other's work can be saved.
  Ending give_way(const Error& error) {
    ward_.end();
    log::event("the series ends, and this copy of the job has been killed");
    return {.error = error};
  }

  Ward& ward_;
  ProcessId job_;
  std::optional<std::uint64_t> origin_;
  Closing closing_;
};

}  // namespace

Ending was_finished() {
  log::event("the series' job has finished, and is not run again; --fresh starts it anew");
  return {kWasFinished};
}

Ending saved_at_notice() {
  log::event("the series ends: the job has its last snapshot, and has been ended");
  return {kSavedAtNotice};
}

Ending ending_before_job(const Call& call) {
  if (call.kind == Call::Kind::kQuit) return quit_at(call);
  log::event(
      fmt::format("notice by {} before the job ran: the series stays as it was", cause_of(call)));
  return {kSavedAtNotice};
}

Ending supervise(const Plan& plan, Crew& crew, Bell& bell, Ward& ward) {
  return Parent(plan, crew, bell, ward).run();
}

Ending attend(const Plan& plan, Crew& crew, Bell& bell, ProcessId job) {
  return Attendant(plan, crew, bell, job).run();
}

}  // namespace ckpt::supervisor
