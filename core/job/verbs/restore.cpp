#include "core/job/verbs/restore.h"

#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "core/base/log.h"
#include "core/base/ranges.h"
#include "core/job/journal/signals.h"
#include "core/job/preflight/host_checks.h"
#include "core/job/rebuild/gpu_refill.h"
#include "core/job/rebuild/process_build.h"
#include "core/job/verbs/park.h"
#include "core/os/cgroups.h"
#include "core/os/host.h"
#include "core/pipeline/repeated_records.h"
#include "core/pipeline/stall_watch.h"
#include "core/pipeline/verify.h"

namespace ckpt {
namespace {

// The driver shows no progress while it reads an image from the job's memory.
Duration silence_of_gpus(const Manifest& manifest, Duration wait_for_gpu) {
  return wait_for_gpu + std::chrono::seconds(sum_of(gpu_needs(manifest), &GpuUse::bytes) / kGiB);
}

Error timed_out(const Context& context, Duration timeout) {
  return {Outcome::kUndone,
          fmt::format("the restore timed out after {:g} s without progress, in the phase {}",
                      std::chrono::duration<double>(timeout).count(),
                      context.monitor().progress().phase),
          "The snapshot is unharmed. If its storage is merely slow, give a longer --timeout.",
          ErrorId::kTimeout};
}

// Whichever step meets such a death sees only that a process has gone. The kernel's count is the
// whole host's, so the step's own remedy stays.
Error blamed_on_memory(const Error& error) {
  if (error.outcome() != Outcome::kUndone && error.outcome() != Outcome::kDied) return error;
  return {Outcome::kUndone,
          fmt::format("the kernel killed a process for lack of memory, and the restore failed: {}",
                      error.what()),
          fmt::format("The snapshot is unharmed. Free memory, or raise the limit of the cgroup "
                      "that it is restored in. If dmesg names another program: {}",
                      error.remedy()),
          ErrorId::kNoMemory};
}

GpuPlacement pass_preflight(const Context& context, Snapshot& snapshot, Site& site) {
  auto unneeded = std::async(std::launch::async, [&] {
    if (site.has_time_to_verify()) verify_unneeded_records(context.pipeline, snapshot);
  });
  const bool uses_cuda = !snapshot.manifest.host.driver.empty();
  const Duration patience = context.tuning.wait_for_gpu;
  context.journals.sweep(context.drafts);
  Blockers blockers = context.blockers();
  // Now, so that the driver starts up beside CRIU.
  if (uses_cuda) blockers.attempt([&] { context.gpus.load(); });
  GpuPlacement placement = site.check(blockers);
  if (!blockers.empty() && patience == Duration(0)) blockers.add(placement.shortages());
  blockers.throw_if_any();
  if (uses_cuda) {
    FilledBlocks& blocks = site.filled_blocks();
    FilledRoom filled{[&] { return room_of(blocks); }, [&] { blocks.clear(); }};
    reserve_gpu_room(context.gpus, placement.needs, {patience, context.cancellation()},
                     blocks.empty() ? FilledRoom() : std::move(filled));
  }
  unneeded.get();
  for (const GpuMove& move : placement.gpus) log::detail(move.from + " becomes " + move.to);
  return placement;
}

// Whatever went wrong, the job is still whole in its snapshot.
[[noreturn]] void end_half_built_job(const Context& context, const Journal& journal,
                                     const Error& error) {
  end_job(context, journal);
  while (::waitpid(-1, nullptr, WNOHANG | __WALL) > 0) {
  }
  if (error.outcome() != Outcome::kDied && error.outcome() != Outcome::kPaused) throw Error(error);
  throw Error(Outcome::kUndone, error.what(), "The snapshot is unharmed: restore it again.",
              error.id());
}

}  // namespace

// A step that throws ends whatever exists of the job. If the worker dies, journal/states.h says
// what `recover` does.
void restore(const Context& context, const SnapshotRef& source, const RestoreOptions& options,
             const SiteChoice& where) {
  // 1. Look. There is no journal yet, and a death leaves nothing.
  context.monitor().begin_phase("preflight", "ckpt");
  context.criu.find_in_background();
  Snapshot snapshot = source.open(Trust::kMustBeOurs);
  const Manifest& manifest = snapshot.manifest;
  context.report.engine = manifest.engine;
  context.report.note_sizes(manifest);
  require_privileges(context, true);
  const std::unique_ptr<Site> site = make_site(context, snapshot, options, where);
  site->reserve();
  const bool needs_all_our_room = barely_fits(snapshot);
  start_reading_early(context, snapshot);
  const std::size_t read_ahead =
      keep_repeated_records(snapshot.chunks, manifest.streams, context.read_ahead_bytes());
  const GpuPlacement placement = pass_preflight(context, snapshot, *site);

  // 2. Make the job's files, namespaces and logs. The site undoes that unless it is kept.
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  Journal journal{.state = JobState::kBuilding,
                  .cuda = cuda_processes_of(manifest, source.address()),
                  .gpus = placement.gpus,
                  .id = manifest.id,
                  .source = source.directory().value_or(""),
                  .remote = source.directory() ? "" : source.address()};
  site->prepare(journal);
  context.journals.write(journal);

  const Duration timeout = options.timeout.value_or(Duration(0));
  std::optional<StallWatch> watch;
  const std::uint64_t earlier_kills = out_of_memory_kills();
  try {
    // 3. kBuilding: CRIU builds the processes, stopped, while the GPU's state is read ahead, and
    //    put on the GPUs if there is room. That memory is ours, and a death frees it.
    context.monitor().begin_phase("criu_restore", "criu");
    context.monitor().expect(manifest.raw_bytes());
    const auto engine = context.engines.for_snapshot(manifest, {journal.cuda, journal.gpus});
    engine->job().place_near(placement.inventory, context.pipeline);
    const Path directory = context.journals.make_work_directory(journal);
    CriuRestore::Subject subject = site->clear_way(directory);
    subject.read_ahead_bytes = read_ahead / 3;
    watch.emplace(context.monitor(), context.cancellation(), timeout);
    auto criu = context.criu.start_restore(context.pipeline, directory, subject);
    // CRIU has started in our cgroup, and so the job will be there.
    if (needs_all_our_room) leave_memory_limit();
    journal.criu = criu->process();
    context.journals.write(journal);
    engine->prefetch(snapshot.chunks, manifest.streams, read_ahead / 3 * 2);
    fill_gpus_early(context, *engine, snapshot, placement, std::move(site->filled_blocks()));
    PidMap pids;
    criu->run([&](const PidMap& built) {
      note_processes(manifest, pids = built, journal);
      site->admit(transformed(journal.processes, &ProcessId::pid), directory);
      context.journals.write(journal);
    });
    criu.reset();
    site->finish(journal, pids);
    engine->job().processes = journal.cuda;

    // 4. kStopped, if `recover` may let the job run from here: it can read only a directory.
    if (source.directory() && site->can_do_without_worker())
      context.journals.advance(journal, JobState::kStopped);

    // 5. Give the job its GPU state. The job may run once every chunk has passed its check.
    watch->extend(silence_of_gpus(manifest, context.tuning.wait_for_gpu) + site->silence());
    refill_gpus(context, *engine, journal,
                {.stays_stopped = site->leaves_job_frozen(),
                 .before_running = [&] { site->before_running(); },
                 .check_all = [&] { verify_gpu_state(context.pipeline, snapshot); }});
    watch.reset();
    site->announce(journal);
  } catch (...) {
    Error error = current_error();
    if (watch && watch->has_struck()) error = timed_out(context, timeout);
    if (out_of_memory_kills() != earlier_kills && !context.cancellation().is_requested())
      error = blamed_on_memory(error);
    end_half_built_job(context, journal, error);
  }

  // 6. Keep what the site has made.
  site->keep();
  if (!site->leaves_job_frozen()) context.journals.close(journal, context.drafts);
  context.report.pid = journal.top_process();
  if (!site->leaves_job_frozen())
    log::if_fails(log::note,
                  [&] { end_holds(context, transformed(journal.cuda, &CudaProcess::id)); });
}

}  // namespace ckpt
