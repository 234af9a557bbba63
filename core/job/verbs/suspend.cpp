#include "core/job/verbs/suspend.h"

#include <fmt/core.h>

#include "core/base/ranges.h"
#include "core/job/capture/gpu_pause.h"
#include "core/job/capture/route.h"
#include "core/job/journal/rollback.h"
#include "core/job/preflight/destination.h"
#include "core/job/preflight/host_checks.h"
#include "core/resources/consent/readiness.h"

namespace ckpt {
namespace {

DestinationFacts check_suspend(const Context& context, Survey& survey,
                               const SuspendOptions& options) {
  Blockers blockers = context.blockers();
  survey_gpu_use(context, survey, blockers);
  if (survey.cuda.empty() && blockers.empty()) blockers.add(without_cuda(options.pid));
  for (const pid_t pid : survey.sharing.tracked)
    for_each_kind(all_kinds(), &kinds::Kind::check_tracked_suspend, pid, blockers);
  DestinationFacts facts;
  if (options.directory) {
    check_room_for_buffers(context, survey, blockers);
    survey.resources = survey_resources(survey.pids());
    facts = check_destination(context, context.places.resolve(*options.directory),
                              {false, survey.gpu_bytes(), survey.resources.files}, blockers);
  } else {
    // Only the pause can tell how much of the tracked memory is blank.
    check_room_in_ram(context, survey, kSuspendToDisk, blockers, [&] {
      return sum_of(survey.cuda, [&](const CudaProcess& process) {
        return context.engines.residue_in(process.id.pid).tracked_bytes;
      });
    });
  }
  blockers.throw_if_any();
  return facts;
}

void require_streaming(GpuEngine& engine) {
  if (engine.image().can_stream()) return;
  const std::string& objection = engine.job().objection;
  throw Error(Outcome::kRefused,
              "only the stream engine can suspend to a directory" +
                  (objection.empty() ? "" : ", and it cannot be used: " + objection),
              "Suspend to RAM, without --to, or use `ckpt save --stop`.", ErrorId::kWrongEngine);
}

}  // namespace

// A death leaves what it would in the first phases of a Save.
void suspend(const Context& context, const SuspendOptions& options) {
  // 1. Look.
  auto [lock, found] = lock_running_job(context, options.pid, false);
  Survey& survey = found;
  const DestinationFacts facts = check_suspend(context, survey, options);
  const bool to_disk = options.directory.has_value();
  Journal journal{.state = JobState::kPausing,
                  .root = options.pid,
                  .processes = survey.processes,
                  .cuda = survey.cuda,
                  .id = random_id(),
                  .destination = options.directory.value_or(""),
                  .disposable = to_disk};
  std::unique_ptr<Route> route;
  std::optional<GpuPause> gpu(std::in_place, context, survey, journal);
  if (to_disk) require_streaming(gpu->engine());

  try {
    // 2. Get ready.
    begin_command(context, journal);
    context.monitor().begin_phase("prepare", "ckpt");
    const Compression compression =
        compression_for(context.tuning.compression, facts, survey.gpu_bytes());
    if (to_disk) {
      route = open_route(context, journal, context.places.resolve(journal.destination),
                         {.compression = compression});
    }
    gpu->arm({.store = to_disk ? &route->gpu_store() : nullptr,
              .snapshot_id = journal.id,
              .keep_buffer = options.keep_buffer,
              .compress = compression != Compression::kNever});
    if (to_disk) require_streaming(gpu->engine());

    // 3. Free the GPUs.
    context.monitor().expect(to_disk ? survey.gpu_bytes() : 0);
    if (!to_disk) context.report.raw_bytes = survey.gpu_bytes();
    {
      const ReadyJob ready(survey.pids(), context.tuning.lock_timeout, context.cancellation());
      gpu->lock();
    }
    std::vector<StreamInfo> streams = gpu->checkpoint();

    // 4. Commit the directory. A rollback reads it, and then deletes it.
    if (to_disk) {
      Manifest manifest = describe_job(survey, SnapshotKind::kGpuState, gpu->engine().name());
      manifest.id = journal.id;
      manifest.streams = std::move(streams);
      route->commit(manifest);
      journal.source = journal.destination;
    }

    // 5. kSuspended: the journal stays until `resume`.
    gpu->engine().driver().expect_state(GpuState::kCheckpointed);
    context.journals.advance(journal, JobState::kSuspended);
  } catch (...) {
    gpu.reset();
    route.reset();
    throw abort_after(current_error(), context, journal);
  }
}

}  // namespace ckpt
