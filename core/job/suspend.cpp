#include "core/job/suspend.h"

#include <fmt/core.h>

#include "core/job/destination.h"
#include "core/job/pause.h"

namespace ckpt {
namespace {

void suspend_to_ram(const Context& context, Survey& survey, GpuJob& gpu, Journal& journal,
                    bool with_agent, bool keep_buffer) {
  with_agent = with_agent && try_to_arm(context, gpu, [&] { gpu.arm_for_ram(keep_buffer); });
  if (!with_agent) gpu.free_kept_memory();
  context.report.engine = with_agent ? "stream" : "driver";
  context.report.raw_bytes = survey.gpu_bytes();
  vacate_gpu(context, survey, journal, gpu, nullptr);
}

void suspend_to_directory(const Context& context, Survey& survey, GpuJob& gpu, Journal& journal,
                          Compression compression) {
  context.report.engine = "stream";
  const auto writer = context.storage.create(journal.destination, journal.id, false);
  ChunkStore store(context.pipeline, *writer, compression);
  gpu.free_kept_memory();
  gpu.arm_for_streaming(journal.id);
  context.monitor().expect(survey.gpu_bytes());
  std::vector<StreamInfo> streams = vacate_gpu(context, survey, journal, gpu, &store);
  Manifest manifest = describe_job(survey, SnapshotKind::kGpuState, "stream");
  manifest.streams = std::move(streams);

  context.monitor().begin_phase("commit", "storage");
  throw_if_interrupted();
  writer->commit(manifest, store.drain());
  context.report.note_sizes(manifest);
  journal.source = journal.destination;
}

}  // namespace

void suspend(const Context& context, const SuspendRequest& request) {
  context.report.pid = request.pid;
  context.monitor().begin_phase("preflight", "ckpt");
  Survey survey = survey_tree(request.pid);
  require_privileges(false);
  Blockers blockers;
  sweep_journals(context.storage);
  const JobLock lock(survey.pids());

  survey_gpu_use(survey, blockers);
  if (survey.cuda.empty() && blockers.empty()) {
    blockers.add({request.pid,
                  fmt::format("process {} and its children do not use CUDA", request.pid),
                  "Give the PID of the job that holds the GPU; nvidia-smi shows it."});
  }
  DestinationFacts destination;
  if (request.destination) {
    const auto place = directory_place(context.storage, *request.destination);
    destination = check_destination(context, *place, false, survey.gpu_bytes(), blockers);
    check_not_held(*place, destination, survey.pids(), blockers);
  } else {
    check_room_in_ram(survey, "Suspend to disk with --to DIR, or raise the memory limit.",
                      blockers);
  }
  blockers.throw_if_any();
  const bool with_agent = may_use_agent(context, survey);
  if (request.destination && !with_agent) {
    throw Error(Outcome::kRefused, "only the stream engine can suspend to a directory",
                "Suspend to RAM, without --to, or use `ckpt save --stop`.");
  }

  Journal journal{.root = request.pid,
                  .processes = survey.processes,
                  .cuda = survey.cuda,
                  .id = random_id(),
                  .destination = request.destination.value_or(""),
                  .disposable = request.destination.has_value()};
  run_or_roll_back(context, journal, [&] {
    context.monitor().begin_phase("prepare", "ckpt");
    GpuJob gpu(context.pipeline, survey.cuda);
    gpu.place_near(survey.inventory);
    if (request.destination) {
      suspend_to_directory(context, survey, gpu, journal,
                           compression_for(context, destination, survey.gpu_bytes()));
    } else {
      suspend_to_ram(context, survey, gpu, journal, with_agent, request.keep_buffer);
    }
    gpu.expect_state(GpuState::kCheckpointed);
    Journal done = journal;
    done.step = Journal::Step::kSuspended;
    done.write();
  });
}

}  // namespace ckpt
