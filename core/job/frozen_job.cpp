#include "core/job/frozen_job.h"

#include <csignal>

#include "core/base/log.h"
#include "core/job/dumpable.h"
#include "core/job/halt.h"
#include "core/job/pause.h"
#include "core/process/attachments.h"
#include "core/process/shared_files.h"
#include "core/process/sockets.h"

namespace ckpt {

namespace {

constexpr int kFreezeTriesMax = 5;

}  // namespace

FrozenJob::FrozenJob(const Context& context, Capture& capture, SnapshotWriter& first,
                     ChunkStore& store, ChunkStore& host_store)
    : context_(context),
      criu_(capture.criu()),
      survey_(capture.survey()),
      journal_(capture.journal()),
      store_(store),
      host_store_(host_store),
      first_(first),
      streaming_(capture.may_stream()),
      gpu_(context_.pipeline, survey_.cuda) {
  context_.monitor().begin_phase("prepare", "ckpt");
  make_dumpable(survey_);
  start_criu();
  choose_engine();
  dump_->wait_until_ready();

  // Progress counts a byte once on its way into a spool, and again on its way out.
  const std::uint64_t spooled = is_leaving() ? survey_.gpu_bytes() : capture.expected_bytes();
  context_.monitor().expect(capture.expected_bytes() + (journal_.remote.empty() ? 0 : spooled));
  paused_at_ = Clock::now();
  std::vector<StreamInfo> streams =
      vacate_gpu(context_, survey_, journal_, gpu_, streaming_ ? &store : nullptr);
  context_.monitor().begin_phase("criu_dump", "criu");
  dump_processes(streams);
  describe(std::move(streams));
}

void FrozenJob::start_criu() {
  dump_.reset();
  dump_.emplace(criu_, journal_.make_work_directory(),
                CriuDump::Subject{journal_.root, find_sockets(survey_.pids()).talks_to_itself,
                                  find_attachments(survey_.pids())},
                context_.pipeline);
  journal_.criu = process_status(dump_->criu_pid()).value_or(ProcessStatus()).id;
  journal_.write();
}

void FrozenJob::choose_engine() {
  gpu_.place_near(survey_.inventory);
  if (is_leaving()) gpu_.spare_the_cores();
  gpu_.free_kept_memory();
  streaming_ =
      streaming_ && try_to_arm(context_, gpu_, [&] { gpu_.arm_for_streaming(journal_.id); });
  if (!streaming_) {
    Blockers blockers;
    check_room_in_ram(survey_, kUseStreamEngine, blockers);
    blockers.throw_if_any();
  }
  context_.report.engine = survey_.cuda.empty() ? "none" : streaming_ ? "stream" : "driver";
}

// CRIU cannot freeze a tree in which a process is just ending, as data loaders' workers keep doing.
void FrozenJob::dump_processes(std::vector<StreamInfo>& streams) {
  for (int tries = 1;; ++tries) {
    // Workers may have been forked meanwhile. Any from now on inherit no devices.
    look_again(survey_);
    make_dumpable(survey_);
    const std::size_t before = streams.size();
    try {
      return dump_->capture(host_store_, streams);
    } catch (const Error& error) {
      if (streams.size() > before || tries == kFreezeTriesMax || was_interrupted()) throw;
      log::detail(error.what());
    }
    start_criu();
  }
}

// Frozen, the job is exactly what CRIU saw.
void FrozenJob::describe(std::vector<StreamInfo> streams) {
  const Survey frozen = survey_tree(journal_.root);
  journal_.processes = frozen.processes;
  manifest_ = describe_job(survey_, SnapshotKind::kJob, *context_.report.engine);
  manifest_.id = journal_.id;
  manifest_.host.criu = criu_.version;
  manifest_.streams = std::move(streams);
  const std::vector<HeldFile> files =
      describe_surroundings(context_.pipeline, frozen.pids(), manifest_);
  manifest_.shared_files =
      store_shared_files(context_.pipeline, files, host_store_, manifest_.streams);
}

StoredChunks& FrozenJob::chunks() {
  if (!chunks_.records) chunks_ = {store_.drain(), first_.read_back()};
  return chunks_;
}

void FrozenJob::commit(SnapshotSink& sink, ChunkStore& store) {
  const std::vector<Extent> extents = store.drain();
  context_.monitor().begin_phase("commit", "storage");
  throw_if_interrupted();
  sink.commit(manifest_, extents);
  context_.report.note_sizes(manifest_);
  context_.report.reused_bytes = store.reused_bytes();
}

std::optional<Error> FrozenJob::go_on() {
  dump_->release();
  StoredChunks& captured = chunks();
  Monitor& monitor = context_.monitor();
  try {
    if (!survey_.cuda.empty()) {
      std::vector<std::uint64_t> image_bytes;
      for (const CudaProcess& process : survey_.cuda) {
        image_bytes.push_back(manifest_.streams[process.stream].bytes);
      }
      monitor.begin_phase("gpu_restore", "gpu");
      monitor.expect(streaming_ ? survey_.gpu_bytes() : 0);
      gpu_.prefetch(captured.extents, *captured.records, image_bytes, context_.read_ahead_bytes());
      gpu_.restore(context_.settings.wait_for_gpu, nullptr, nullptr);
      monitor.begin_phase("unlock", "gpu");
      gpu_.unlock();
    }
    report_pause();
    gpu_.disarm();
    gpu_.expect_state(GpuState::kRunning);
    return std::nullopt;
  } catch (const Error& error) {
    // Anything else may mean that the snapshot cannot be read back.
    if (error.outcome() != Outcome::kRefused && error.outcome() != Outcome::kDied) throw;
    return error;
  }
}

void FrozenJob::stop() {
  journal_.step = Journal::Step::kBuilt;
  journal_.write();
  // The signal waits for CRIU to let go, and then comes before any of the job's code.
  stop_processes(journal_.processes, [&] { dump_->release(); });
}

void FrozenJob::kill() {
  context_.monitor().begin_phase("stop", "ckpt");
  journal_.step = Journal::Step::kEnding;
  try {
    journal_.write();
  } catch (const Error& error) {
    log::detail(error.what());  // the snapshot is durable, so there is nothing left to protect
  }
  for (const ProcessId& id : journal_.processes) send_signal(id, SIGKILL);
  report_pause();
}

void FrozenJob::report_pause() const { context_.report.paused_seconds = seconds_since(paused_at_); }

}  // namespace ckpt
