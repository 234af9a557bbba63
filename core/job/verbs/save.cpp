#include "core/job/verbs/save.h"

#include <fmt/core.h>

#include <csignal>

#include "core/base/log.h"
#include "core/job/capture/gpu_pause.h"
#include "core/job/capture/process_dump.h"
#include "core/job/capture/route.h"
#include "core/job/capture/spool.h"
#include "core/job/journal/rollback.h"
#include "core/job/journal/signals.h"
#include "core/job/preflight/destination.h"
#include "core/job/preflight/host_checks.h"
#include "core/job/preflight/save_checks.h"
#include "core/process/container/image.h"
#include "core/process/container/layer.h"
#include "core/process/kept_connections.h"

namespace ckpt {
namespace {

// A peer or a pipe always needs one. A disk gets one if that lets the job run on sooner.
Path choose_spool(const Context& context, const SaveOptions& options, const Journal& journal,
                  const Survey& survey, const GpuEngine& engine, bool is_in_memory) {
  const std::uint64_t in_job = engine.image().can_stream() ? 0 : survey.gpu_bytes();
  const DeviceMover* device = engine.device();
  const LateEstimate late =
      device != nullptr ? device->estimate_late_chunks(survey.inventory) : LateEstimate();
  const SpoolNeed need{
      options.spool, journal.id,
      options.stop ? survey.gpu_bytes() - in_job : minus_or_zero(survey.total_bytes(), late.bytes),
      in_job};
  if (!journal.remote.empty()) return require_spool(context, need);
  if (options.stop || is_in_memory) return {};
  // An engine that can let the data wait on the GPU takes host memory only if the user offers it.
  if (device != nullptr && !options.spool && !context.host_memory) {
    if (late.bytes < survey.gpu_bytes() / 2 && options.parent.empty()) {
      log::note(fmt::format(
          "{}, so the job stays paused while it is written; --spool /dev/shm would shorten that",
          late.obstacle));
    }
    return {};
  }
  if (const std::optional<Path> spool = find_fast_spool(context, need)) return *spool;
  log::note(
      fmt::format("the job stays paused while it is written: a spool of {} does not fit in "
                  "--spool within --host-mem",
                  format_size(need.bytes)));
  return {};
}

// The snapshot is all the more valuable if the job did not come back, so the error says that it is
// there. After a death the rollback follows, to release the survivors.
Error despite_snapshot(const Error& error, const SnapshotRef& snapshot, const Journal& journal) {
  const Error kept(error.outcome(),
                   fmt::format("{}; the snapshot {} is complete", error.what(), snapshot.address()),
                   error.remedy(), error.id());
  return kept.outcome() == Outcome::kRefused ? as_paused(kept, journal) : kept;
}

// The job has ended by now, so a failure leaves only the warning that they are closed.
void keep_connections(const Context& context, KeptConnections& connections, Duration lifetime) {
  try {
    connections.keep_for(lifetime);
    std::erase_if(context.report.warnings,
                  [](const Blocker& warning) { return warning.id == ErrorId::kOuterConnections; });
  } catch (const Error& error) {
    log::note(fmt::format("the job's connections could not be kept: {}", error.what()));
  }
}

}  // namespace

// Each step says what is left if the worker dies within it; journal/states.h says what `recover`
// then does. A step that throws is undone in the same way, by run_or_roll_back.
void save(const Context& context, const SnapshotRef& destination, const SaveOptions& options) {
  // 1. Look. There is no journal yet, and a death leaves nothing.
  auto [lock, found] = lock_running_job(context, options.pid, true);
  Survey& survey = found;
  if (options.only_process && survey.processes[0] != options.only_process) {
    throw Error({{options.pid,
                  fmt::format("the job has ended, and another process has its PID {}", options.pid),
                  "Restore the job.", ErrorId::kNoProcess}});
  }
  Blockers blockers = context.blockers();
  check_job(context, survey, options.pause.engine, blockers);
  if (options.trial && (options.stop || options.stops_later))
    check_trial(context, survey.resources, blockers);
  if (options.keep_connections) check_connections_can_be_kept(survey.resources, blockers);
  FileCapture files(context.pipeline, options.files);
  files.check(survey.resources, destination.directory(), blockers);
  if (const auto directory = destination.directory()) context.drafts.sweep_beside(*directory);
  const std::uint64_t bytes = survey.total_bytes();
  const DestinationFacts facts = check_destination(
      context, destination, {options.replace, bytes, survey.resources.files}, blockers);
  blockers.throw_if_any();
  const bool is_container = survey.resources.is_container;
  const std::optional<KeyValue> image = is_container && !options.without_layer
                                            ? image_term_of(context.pipeline, options.pid)
                                            : std::nullopt;

  auto engine = context.engines.choose(options.pause.engine, {survey.cuda}, survey.inventory);
  const Compression compression = compression_for(options.compression, facts, bytes);
  Journal journal{.state = JobState::kPausing,
                  .root = options.pid,
                  .processes = survey.processes,
                  .cuda = survey.cuda,
                  .id = random_id(),
                  .destination = destination.directory().value_or(""),
                  .remote = destination.directory() ? "" : destination.address()};
  journal.spool = choose_spool(context, options, journal, survey, *engine, facts.in_memory);

  std::optional<KeptConnections> connections;
  // The journal is written, and is kPausing up to step 7.
  run_or_roll_back(context, journal, options.pause.wait_for_gpu, [&] {
    // 2. Get ready. The job runs; a death leaves an unfinished snapshot, hidden, and an idle agent.
    context.monitor().begin_phase("prepare", "ckpt");
    const std::unique_ptr<Route> route = open_route(
        context, journal, destination,
        {{options.replace, options.parent}, compression, options.compression, options.stop});
    GpuPause gpu(context, options.pause, survey, journal, std::move(engine));
    ProcessDump dump(context, survey, journal);
    route->gpu_store().check_reusable();
    files.store_ahead(survey.resources, route->late_store());
    dump.start(options.stop && options.trial);
    gpu.arm({.store = &route->gpu_store(),
             .snapshot_id = journal.id,
             .spare_cores = options.stop && !journal.remote.empty(),
             .late_store = options.stop ? nullptr : &route->late_store(),
             .compress = compression != Compression::kNever});
    dump.wait_until_ready();
    dump.wait_for_consent(options.pause.lock_timeout);

    // 3. Free the GPUs. A death leaves the job's CUDA calls blocked, and each chunk on the GPU
    // (mapped by the job, or kept by the journal's holder), in the job, or in the spool or the
    // destination.
    context.monitor().expect(route->traffic(survey.gpu_bytes(), bytes));
    gpu.lock();
    std::vector<StreamInfo> gpu_streams = gpu.checkpoint();

    // 4. Freeze and dump the processes, and try to restore them. At a death CRIU lets them go by
    // itself, and the trial's copy ends.
    Manifest manifest = dump.capture(route->host_store(), std::move(gpu_streams));
    files.capture(dump.resources(), route->late_store(), route->host_store(), manifest);
    if (is_container && !options.without_layer) {
      capture_layer(context.pipeline, dump.resources(), route->late_store(), route->host_store(),
                    manifest);
    }
    if (image) manifest.container.terms.push_back(*image);
    manifest.labels = options.labels;
    if (options.keep_connections) {
      connections.emplace(manifest.id, dump.resources().sockets);
      manifest.has_kept_connections = connections->count() > 0;
    }

    // 5. Unless it is to stop, let the job run on, and then store what had stayed on the GPU. A
    // death leaves it as in step 3, or running.
    std::optional<Error> not_running;
    if (!options.stop) {
      dump.release();
      not_running = gpu.restore(route->landed(), manifest.streams);
    }

    // 6. Commit. The snapshot takes its name in one step, once it is durable. A rollback keeps it.
    route->commit(manifest);
    if (not_running) throw despite_snapshot(*not_running, destination, journal);
    if (!options.stop) return;

    // 7. kEnding: kill the job while CRIU or SIGSTOP holds it, so that it cannot run past its
    // snapshot.
    context.monitor().begin_phase("stop", "ckpt");
    try {
      context.journals.advance(journal, JobState::kEnding);
      if (journal.processes.size() > 1) {
        stop_processes(
            journal.processes, [&] { dump.release(); }, Cancellation());
        end_descendants(journal.processes);
      }
    } catch (const Error& error) {
      log::detail(error.what());  // the snapshot is durable, so there is nothing left to protect
    }
    signal_all(journal.processes, SIGKILL);
    gpu.report_pause();
  });

  // 8. Delete the spool, and last the journal.
  options.stop ? end_job(context, journal) : context.journals.close(journal, context.drafts);
  if (connections) keep_connections(context, *connections, *options.keep_connections);
}

}  // namespace ckpt
