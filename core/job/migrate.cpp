#include "core/job/migrate.h"

#include "core/base/scope_exit.h"
#include "core/job/capture/gpu_pause.h"
#include "core/job/capture/process_dump.h"
#include "core/job/capture/route.h"
#include "core/job/capture/spool.h"
#include "core/job/migration/decision.h"
#include "core/job/preflight/destination.h"
#include "core/job/preflight/host_checks.h"
#include "core/job/preflight/save_checks.h"
#include "core/job/rollback.h"
#include "core/job/save.h"
#include "core/job/signals.h"

namespace ckpt {
namespace {

struct Preflight {
  JobLock lock;
  Survey survey;
  DestinationFacts destination;
};

Preflight check_both_ends(const Context& context, const std::shared_ptr<Peer>& peer,
                          const MigrateOptions& options) {
  auto [lock, survey] = lock_running_job(context, options.pid, true);
  Blockers blockers = context.blockers();
  check_job(context, survey, options.pause.engine, blockers);
  const DestinationFacts facts =
      check_migration(context, survey, *peer, options.arrival,
                      *snapshot_in(peer, arriving_snapshot(options.arrival.id)), blockers);
  blockers.throw_if_any();
  return {std::move(lock), std::move(survey), facts};
}

}  // namespace

// Until step 6 the target's copy can never start, so a failure or a death is rolled back as one of
// `save` is, after an ABORT to the target.
void migrate(const Context& context, MigrateOptions options) {
  const std::string id = options.arrival.id = random_id();
  const std::shared_ptr<Peer> peer = context.reach_peer(options.target);
  const std::string precopy = options.precopy ? precopy_snapshot(id) : "";

  // 1. With --precopy, send a snapshot while the job runs, so that the peer has most chunks.
  if (options.precopy) check_both_ends(context, peer, options);
  ScopeExit discard_precopy([&] {
    if (options.precopy) forget_migration(context, options.target, id);
  });
  if (options.precopy) {
    save(context, *snapshot_in(peer, precopy),
         {.pid = options.pid,
          .compression = options.compression,
          .spool = options.spool,
          .pause = options.pause});
    context.report.precopy_paused_seconds = std::exchange(context.report.paused_seconds, {});
  }

  // 2. Look.
  Preflight preflight = check_both_ends(context, peer, options);
  Survey& survey = preflight.survey;
  const std::uint64_t bytes = survey.total_bytes();
  auto engine = context.engines.choose(engine_for(options.pause.engine, preflight.destination),
                                       {survey.cuda}, survey.inventory);
  const std::uint64_t in_job = engine->can_stream() ? 0 : survey.gpu_bytes();
  Journal journal{
      .state = JobState::kPausing,
      .root = options.pid,
      .processes = survey.processes,
      .cuda = survey.cuda,
      .id = id,
      .spool = require_spool(context, {options.spool, id, survey.gpu_bytes() - in_job, in_job}),
      .remote = peer->address_of(arriving_snapshot(id)),
      .peer = options.target};
  discard_precopy.dismiss();

  run_or_roll_back(context, journal, options.pause.wait_for_gpu, [&] {
    // 3. Freeze the job and send it, as steps 2 to 4 and 6 of `save` do.
    context.monitor().begin_phase("prepare", "ckpt");
    const std::unique_ptr<Route> route =
        route_to_remote(context, journal, peer->create(arriving_snapshot(id), {.precopy = precopy}),
                        {compression_for(options.compression, preflight.destination, bytes),
                         options.compression, true});
    GpuPause gpu(context, options.pause, survey, journal, std::move(engine));
    ProcessDump dump(context, survey, journal);
    dump.start();
    gpu.arm({.store = &route->gpu_store(),
             .cycle = id,
             .spare_cores = true,
             .compress = options.compression != Compression::kNever});
    dump.wait_until_ready();
    context.monitor().expect(route->traffic(survey.gpu_bytes(), bytes));
    gpu.lock();
    Manifest manifest = dump.capture(route->host_store(), gpu.checkpoint(), false);
    route->commit(manifest);

    // 4. The target restores it, runs none of its code, and says READY.
    context.monitor().begin_phase("remote_restore", "peer");
    peer->prepare(options.arrival);

    // 5. kStopped: pass the job from CRIU to SIGSTOP, which outlives ckpt.
    context.journals.advance(journal, JobState::kStopped);
    stop_processes(
        journal.processes, [&] { dump.release(); }, context.cancellation());
    context.cancellation().throw_if_requested();
    gpu.report_pause();

    // 6. kCommitted: from here on, only the target's answer lets this copy run again.
    context.journals.advance(journal, JobState::kCommitted);
  });

  // 7. Say GO, and end this copy once the other runs.
  context.monitor().begin_phase("hand_over", "ckpt");
  if (!conclude_migration(context, journal, *peer, options.pause.wait_for_gpu)) {
    throw Error(Outcome::kUndone, "the job did not start at " + options.target.name(),
                "See that server's log. The job runs on here.");
  }
}

}  // namespace ckpt
