#include "core/job/verbs/migrate.h"

#include "core/base/scope_exit.h"
#include "core/job/capture/save_phases.h"
#include "core/job/migration/decision.h"
#include "core/job/migration/precopy.h"
#include "core/job/preflight/destination.h"
#include "core/job/preflight/far_ranks.h"
#include "core/job/preflight/host_checks.h"
#include "core/job/preflight/save_checks.h"
#include "core/job/verbs/save.h"

namespace ckpt {
namespace {

CheckedJob check_both_ends(const Context& context, pid_t pid, const Peer& peer,
                           const Arrival& arrival) {
  auto [lock, survey] = lock_running_job(context, pid, true);
  Blockers blockers = context.blockers();
  const DestinationFacts facts = check_migration(context, survey, peer, arrival, blockers);
  blockers.throw_if_any();
  return {std::move(lock), std::move(survey), facts};
}

// The GPU memory of a job that is not tracked can be read only in a pause.
bool needs_pause_for_precopy(const Context& context, const Survey& survey) {
  return !survey.cuda.empty() &&
         context.engines.choose(context.tuning.engine, {survey.cuda}, survey.inventory)->device() ==
             nullptr;
}

}  // namespace

Arrival new_arrival(const Context& context, const RestoreOptions& options) {
  return {random_id(), options, context.tuning.wait_for_gpu, context.tuning.allowed};
}

DestinationFacts check_migration(const Context& context, Survey& survey, const Peer& target,
                                 const Arrival& arrival, Blockers& blockers) {
  if (!survey.processes.empty()) {
    check_job(context, survey, blockers);
    if (survey.resources.is_container) {
      blockers.add(
          {0, "a container cannot migrate, since only its engine can make its place on a node",
           "Save it, and start a container from the snapshot there.", ErrorId::kNamespace});
      return {};
    }
    check_freezer(survey.processes[0].pid, blockers);
    check_no_far_ranks(survey.resources, blockers);
  }
  const bool is_reachable = !survey.cuda_is_known || blockers.attempt([&] {
    Manifest draft = describe_job(survey, SnapshotKind::kJob, "");
    draft_resources(context.pipeline, survey.resources, draft);
    blockers.add(target.migrations->check(draft, arrival));
  });
  if (!is_reachable) return {};
  return check_destination(context, {target.snapshots, arriving_snapshot(arrival.id)},
                           {.bytes = survey.total_bytes()}, blockers);
}

void migrate(const Context& context, const PeerAddress& target, const MigrateOptions& options) {
  const Arrival arrival = new_arrival(context, options.restore);
  const Peer peer = context.places.reach(target);

  // 1. Look.
  std::optional<CheckedJob> job = check_both_ends(context, options.pid, peer, arrival);
  if (options.precopy) context.report.precopy_paused_seconds = 0;

  // 2. If a precopy needs a pause, spool a snapshot in a short one, and send it while the job runs.
  const bool pauses_first = options.precopy && needs_pause_for_precopy(context, job->survey);
  const std::string first = pauses_first ? precopy_snapshot(arrival.id) : "";
  ScopeExit discard_first([&] {
    if (pauses_first) forget_migration(context, target, arrival.id);
  });
  if (pauses_first) {
    job.reset();
    save(context, {peer.snapshots, first}, {}, {.pid = options.pid});
    context.report.precopy_paused_seconds = std::exchange(context.report.paused_seconds, {});
    job = check_both_ends(context, options.pid, peer, arrival);
  }

  const std::uint64_t bytes = job->survey.total_bytes();
  Save phases(
      context, std::move(*job),
      {.destination = {peer.snapshots, arriving_snapshot(arrival.id)},
       .create = {.precopy = first,
                  .arriving_bytes = bytes + (options.precopy ? precopy_bytes_max(bytes) : 0)},
       .is_leaving = true,
       .with_precopy = options.precopy,
       .id = arrival.id,
       .peer = target});
  discard_first.dismiss();
  Journal journal;
  try {
    // 3. Freeze the job and send it. The target's copy cannot start yet, so this can be aborted.
    if (options.precopy) phases.precopy(*peer.migrations, arrival);
    phases.prepare();
    phases.pause();
    phases.capture();
    phases.commit();
    // 4. The target restores it, runs none of its code, and says READY.
    context.monitor().begin_phase("remote_restore", "peer");
    peer.migrations->prepare(arrival);
    // 5. From here on, only the target's answer lets this copy run again.
    journal = phases.freeze();
  } catch (...) {
    throw phases.abort(current_error());
  }

  // 6. Say GO, and end this copy once the other runs.
  context.monitor().begin_phase("hand_over", "ckpt");
  if (!conclude_migration(context, journal, *peer.migrations)) {
    throw Error(Outcome::kUndone, "the job did not start at " + target.name(),
                "See that server's log. The job runs on here.", ErrorId::kMigrationFailed);
  }
}

}  // namespace ckpt
