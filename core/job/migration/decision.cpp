#include "core/job/migration/decision.h"

#include <fmt/core.h>

#include "core/base/log.h"
#include "core/job/journal/rollback.h"
#include "core/job/journal/signals.h"

namespace ckpt {

bool call_off_migration(const Context& context, const Journal& journal) noexcept {
  try {
    const Decision::State state =
        context.places.reach(journal.peer).migrations->decide(journal.id, false).state;
    if (state == Decision::State::kAborted) return true;
    log::error(state == Decision::State::kRunning ? "the job also runs at the peer"
                                                  : "the job may also run at the peer",
               "Look there, and end one of the two.");
  } catch (const std::exception& error) {
    log::note(fmt::format("the peer was not told that the migration is off: {}", error.what()));
  }
  return false;
}

void withdraw_commit(const Context& context, Journal& journal) {
  try {
    context.journals.advance(journal, JobState::kStopped);
    roll_back(context, journal, {rollback_wait(context)});
  } catch (...) {
    throw as_paused(current_error(), journal);
  }
}

void forget_migration(const Context& context, const PeerAddress& peer,
                      const std::string& id) noexcept {
  // If this fails, the server deletes them after a day.
  log::if_fails(log::detail, [&] { context.places.reach(peer).migrations->forget(id); });
}

bool conclude_migration(const Context& context, Journal& journal, MigrationTarget& peer) {
  const Clock::time_point start = Clock::now();
  Decision decision;
  std::string doubt = "it has no record of the outcome";
  try {
    decision = peer.decide(journal.id, true);
  } catch (const Error& error) {
    doubt = error.what();
  }
  if (decision.state == Decision::State::kUnknown) {
    throw Error(Outcome::kUnknown,
                fmt::format("it is unknown whether the job runs at {}, so it stays frozen here: {}",
                            journal.peer.name(), doubt),
                fmt::format("`ckpt recover --pid {}` asks again. If you know that it does not run "
                            "there, add --force.",
                            journal.root),
                ErrorId::kMigrationInDoubt);
  }
  if (decision.state == Decision::State::kAborted) {
    withdraw_commit(context, journal);
    return false;
  }
  if (context.report.paused_seconds) *context.report.paused_seconds += seconds_since(start);
  context.report.peer = journal.peer.name();
  context.report.pid = decision.pid;
  forget_migration(context, journal.peer, journal.id);
  // Parents would have to be thawed to reap their children, and a SIGCONT could then run them.
  if (journal.freezers.empty()) end_descendants(journal.processes);
  end_job(context, journal);
  return true;
}

}  // namespace ckpt
