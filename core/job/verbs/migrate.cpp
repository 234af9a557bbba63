#include "core/job/verbs/migrate.h"

#include "core/base/scope_exit.h"
#include "core/job/capture/gpu_pause.h"
#include "core/job/capture/process_dump.h"
#include "core/job/capture/route.h"
#include "core/job/capture/spool.h"
#include "core/job/journal/rollback.h"
#include "core/job/journal/signals.h"
#include "core/job/migration/decision.h"
#include "core/job/migration/precopy.h"
#include "core/job/preflight/destination.h"
#include "core/job/preflight/host_checks.h"
#include "core/job/preflight/save_checks.h"
#include "core/job/verbs/save.h"

namespace ckpt {
namespace {

struct Preflight {
  JobLock lock;
  Survey survey;
  DestinationFacts destination;
};

Preflight check_both_ends(const Context& context, const Peer& peer, const MigrateOptions& options) {
  auto [lock, survey] = lock_running_job(context, options.pid, true);
  Blockers blockers = context.blockers();
  check_job(context, survey, options.pause.engine, blockers);
  const DestinationFacts facts =
      check_migration(context, survey, *peer.migrations, options.arrival,
                      {peer.snapshots, arriving_snapshot(options.arrival.id)}, blockers);
  blockers.throw_if_any();
  return {std::move(lock), std::move(survey), facts};
}

std::unique_ptr<GpuEngine> choose_engine(const Context& context, const MigrateOptions& options,
                                         const Preflight& preflight) {
  return context.engines.choose(options.pause.engine, {preflight.survey.cuda},
                                preflight.survey.inventory);
}

}  // namespace

// Until step 6 the target's copy can never start, so a failure or a death is rolled back as one of
// `save` is, after an ABORT to the target.
void migrate(const Context& context, MigrateOptions options) {
  const std::string id = options.arrival.id = random_id();
  const Peer peer = context.places.reach(options.target);
  const SnapshotRef arriving{peer.snapshots, arriving_snapshot(id)};

  // 1. Look.
  std::optional<Preflight> preflight = check_both_ends(context, peer, options);
  if (options.precopy) context.report.precopy_paused_seconds = 0;

  // 2. The GPU memory of a job that is not tracked can be read only in a pause. So --precopy takes
  // a short one to spool a snapshot, and sends that while the job runs.
  const bool needs_first_pause = options.precopy && !preflight->survey.cuda.empty() &&
                                 choose_engine(context, options, *preflight)->device() == nullptr;
  const std::string first = needs_first_pause ? precopy_snapshot(id) : "";
  ScopeExit discard_precopy([&] {
    if (needs_first_pause) forget_migration(context, options.target, id);
  });
  if (needs_first_pause) {
    preflight.reset();
    save(context, {peer.snapshots, first},
         {.pid = options.pid,
          .compression = options.compression,
          .spool = options.spool,
          .pause = options.pause});
    context.report.precopy_paused_seconds = std::exchange(context.report.paused_seconds, {});
    preflight = check_both_ends(context, peer, options);
  }

  Survey& survey = preflight->survey;
  const std::uint64_t bytes = survey.total_bytes();
  auto engine = choose_engine(context, options, *preflight);
  const std::uint64_t in_job = engine->image().can_stream() ? 0 : survey.gpu_bytes();
  const std::uint64_t spooled =
      survey.gpu_bytes() - in_job +
      (options.precopy && engine->device() != nullptr ? precopy_bytes_max(survey.gpu_bytes()) : 0);
  Journal journal{.state = JobState::kPausing,
                  .root = options.pid,
                  .processes = survey.processes,
                  .cuda = survey.cuda,
                  .id = id,
                  .spool = require_spool(context, {options.spool, id, spooled, in_job}),
                  .remote = arriving.address(),
                  .peer = options.target};
  discard_precopy.dismiss();

  run_or_roll_back(context, journal, options.pause.wait_for_gpu, [&] {
    // 3. Freeze the job and send it, as steps 2 to 4 and 6 of `save` do.
    context.monitor().begin_phase("prepare", "ckpt");
    const std::unique_ptr<Route> route =
        open_route(context, journal, arriving,
                   {{.precopy = first,
                     .arriving_bytes = bytes + (options.precopy ? precopy_bytes_max(bytes) : 0)},
                    compression_for(options.compression, preflight->destination, bytes),
                    options.compression,
                    true});
    GpuPause gpu(context, options.pause, survey, journal, std::move(engine));
    ProcessDump dump(context, survey, journal);
    if (!options.precopy) dump.start();
    gpu.arm({.store = &route->gpu_store(),
             .snapshot_id = id,
             .spare_cores = true,
             .compress = options.compression != Compression::kNever});
    if (options.precopy) {
      precopy(context, survey, gpu.engine(), *route);
      refresh_processes(context, survey);
      survey.resources = survey_resources(survey.pids());
      dump.start();
    }
    dump.wait_until_ready();
    dump.wait_for_consent(options.pause.lock_timeout);
    context.monitor().expect(route->traffic(survey.gpu_bytes(), bytes));
    gpu.lock();
    Manifest manifest = dump.capture(route->host_store(), gpu.checkpoint());
    route->commit(manifest);

    // 4. The target restores it, runs none of its code, and says READY.
    context.monitor().begin_phase("remote_restore", "peer");
    peer.migrations->prepare(options.arrival);

    // 5. kStopped: pass the job from CRIU to SIGSTOP and the freezer, which outlive ckpt.
    context.journals.advance(journal, JobState::kStopped);
    stop_processes(
        journal.processes, [&] { dump.release(); }, context.cancellation());
    freeze_job(context, journal);
    context.cancellation().throw_if_requested();
    gpu.report_pause();

    // 6. kCommitted: from here on, only the target's answer lets this copy run again.
    context.journals.advance(journal, JobState::kCommitted);
  });

  // 7. Say GO, and end this copy once the other runs.
  context.monitor().begin_phase("hand_over", "ckpt");
  if (!conclude_migration(context, journal, *peer.migrations, options.pause.wait_for_gpu)) {
    throw Error(Outcome::kUndone, "the job did not start at " + options.target.name(),
                "See that server's log. The job runs on here.", ErrorId::kMigrationFailed);
  }
}

}  // namespace ckpt
