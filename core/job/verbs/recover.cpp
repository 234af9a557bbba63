#include "core/job/verbs/recover.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/job/journal/rollback.h"
#include "core/job/journal/signals.h"
#include "core/job/migration/arrival_record.h"
#include "core/job/migration/decision.h"
#include "core/job/preflight/paused_job.h"
#include "core/job/verbs/park.h"

namespace ckpt {
namespace {

void start_arrived_job(const Context& context, const Journal& journal, bool force) {
  if (!force) {
    throw Error(
        Outcome::kUnknown, "the job has migrated here, and awaits the word of its source",
        "Run `ckpt recover` there. If you know that it does not run there, add --force here.",
        ErrorId::kMigrationInDoubt);
  }
  if (decide_arrival(context, journal.arrival, true).state != Decision::State::kRunning) {
    throw death_of(journal.top_process());
  }
}

[[noreturn]] void end_and_name_snapshot(const Context& context, const Journal& journal) {
  end_job(context, journal);
  const Path snapshot = !journal.remote.empty()        ? Path(journal.remote)
                        : !journal.destination.empty() ? journal.destination
                                                       : journal.source;
  throw Error(Outcome::kDied,
              fmt::format("the job is not running: it is in the snapshot {}", snapshot.string()),
              fmt::format("Run `ckpt restore --from '{}'`.", snapshot.string()),
              ErrorId::kJobInSnapshot);
}

void roll_back_with_spool(const Context& context, Journal& journal, const RecoverOptions& options) {
  try {
    if (context.tuning.spool && !journal.locations().empty()) {
      const Path spool = *context.tuning.spool / journal.id;
      std::erase(journal.rescue_spools, spool);
      if (spool != journal.spool) journal.rescue_spools.push_back(spool);
      context.journals.write(journal);
    }
    roll_back(context, journal,
              {{context.tuning.wait_for_gpu, context.cancellation()}, options.from});
  } catch (...) {
    throw as_paused(current_error(), journal);
  }
}

}  // namespace

void recover(const Context& context, const RecoverOptions& options) {
  const JobLock lock = lock_paused_job(context, options.pid);
  Journal journal = journal_of_paused_job(context, options.pid, options.force);
  switch (rule_of(journal.state).recovery) {
    case Recovery::kAwaitSource:
      return start_arrived_job(context, journal, options.force);
    case Recovery::kAskTarget:
      if (options.force) return withdraw_commit(context, journal);
      conclude_migration(context, journal, *context.places.reach(journal.peer).migrations);
      return;
    case Recovery::kEnd:
      end_and_name_snapshot(context, journal);
    case Recovery::kEndIfBroken:
      if (!std::ranges::all_of(journal.processes, is_viable))
        end_and_name_snapshot(context, journal);
      [[fallthrough]];
    case Recovery::kRollBack:
    case Recovery::kContinue:
      roll_back_with_spool(context, journal, options);
      return end_holds(context, journal.processes);
  }
}

std::optional<pid_t> find_interrupted_restore(const JournalStore& journals, const Path& source) {
  for (const Journal& journal : journals.all()) {
    const bool is_restore =
        (journal.state == JobState::kBuilding || journal.state == JobState::kStopped) &&
        journal.peer.host.empty();
    const bool is_from_there = journal.source == source || journal.source.parent_path() == source;
    if (is_restore && is_from_there && !journal.is_foreign() && !journal.is_locked())
      return journal.root;
  }
  return std::nullopt;
}

}  // namespace ckpt
