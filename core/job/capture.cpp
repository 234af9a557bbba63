#include "core/job/capture.h"

#include <fmt/core.h>

#include <algorithm>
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

constexpr const char* kUsualSpool = "/dev/shm";
constexpr int kFreezeTriesMax = 5;

// Returns the files that the job holds.
std::vector<HeldFile> describe_surroundings(Pipeline& pipeline, const std::vector<pid_t>& tree,
                                            Manifest& manifest) {
  manifest.attachments = find_attachments(tree);
  manifest.listeners = find_sockets(tree).listeners;
  std::vector<HeldFile> files = find_held_files(tree, manifest.attachments);
  if (auto lost = unreachable_files(files); !lost.empty()) throw Error(std::move(lost));
  manifest.needed_files = describe_needed_files(pipeline, files);
  return files;
}

}  // namespace

Capture::Capture(const Context& context, pid_t pid, Blockers& blockers) : context_(context) {
  context.report.pid = pid;
  context.monitor().begin_phase("preflight", "ckpt");
  survey_ = survey_tree(pid);
  require_privileges(true);
  sweep_journals(context.storage);
  lock_.emplace(survey_.pids());

  const auto criu = run_detached([chosen = context.settings.criu] { return find_criu(chosen); });
  survey_gpu_use(survey_, blockers);
  check_dumpable(survey_, blockers);
  expected_bytes_ = survey_.gpu_bytes() + survey_.host_bytes();
  blockers.attempt([&] { check_criu_suits(criu_ = criu.get(), survey_); });
}

Manifest describe_running_job(const Context& context, const Survey& survey) {
  Manifest manifest = describe_job(survey, SnapshotKind::kJob, "");
  describe_surroundings(context.pipeline, survey.pids(), manifest);
  return manifest;
}

Journal& Capture::begin(const std::string& id) {
  streaming_ = may_use_agent(context_, survey_);
  return journal_ = {.root = survey_.processes[0].pid,
                     .processes = survey_.processes,
                     .cuda = survey_.cuda,
                     .id = id};
}

bool Capture::has_room(const Path& spool, std::uint64_t bytes) const {
  const DestinationFacts facts = context_.storage.examine(spool, false);
  const std::uint64_t in_job = streaming_ ? 0 : survey_.gpu_bytes();
  const std::uint64_t room =
      facts.in_memory ? std::min(facts.free_bytes, minus_or_zero(context_.memory_budget(), in_job))
                      : facts.free_bytes;
  return facts.blockers.empty() && room >= bytes + bytes / 16;
}

std::optional<Path> Capture::fast_spool_for(std::uint64_t bytes) const {
  const Path spool = context_.settings.spool.value_or(kUsualSpool) / journal_.id;
  const bool fast = context_.settings.spool || context_.storage.examine(spool, false).in_memory;
  return fast && has_room(spool, bytes) ? std::optional(spool) : std::nullopt;
}

Path Capture::require_spool(bool for_gpu_only) const {
  const std::uint64_t bytes = !for_gpu_only ? expected_bytes_
                              : streaming_  ? survey_.gpu_bytes()
                                            : 0;
  if (const std::optional<Path> spool = fast_spool_for(bytes)) return *spool;
  Path spool = Path(kUsualDiskSpool) / journal_.id;
  if (!context_.settings.spool && has_room(spool, bytes)) return spool;
  throw Error(
      Outcome::kRefused,
      fmt::format("there is no room in {} for a spool of {}, which keeps the job safe until "
                  "it has arrived",
                  context_.settings.spool ? context_.settings.spool->string()
                                          : fmt::format("{} or {}", kUsualSpool, kUsualDiskSpool),
                  format_size(bytes)),
      "Name another directory with --spool, or raise --host-mem.");
}

Compression spool_compression(const Context& context, const SnapshotWriter& spool) {
  return spool.is_immediate() ? Compression::kNever : context.settings.compression;
}

FrozenJob::FrozenJob(Capture& capture, SnapshotWriter& first, ChunkStore& store,
                     ChunkStore* for_host_memory)
    : capture_(capture),
      context_(capture.context_),
      survey_(capture.survey_),
      journal_(capture.journal_),
      store_(store),
      host_store_(for_host_memory != nullptr ? *for_host_memory : store),
      first_(first),
      gpu_(context_.pipeline, survey_.cuda) {
  context_.monitor().begin_phase("prepare", "ckpt");
  make_dumpable(survey_);
  start_criu();
  choose_engine();
  dump_->wait_until_ready();

  paused_at_ = Clock::now();
  // A spool's follower counts each byte a second time.
  context_.monitor().expect(capture.expected_bytes_ + (journal_.remote.empty() ? 0
                                                       : for_host_memory != nullptr
                                                           ? survey_.gpu_bytes()
                                                           : capture.expected_bytes_));
  std::vector<StreamInfo> streams =
      vacate_gpu(context_, survey_, journal_, gpu_, capture.streaming_ ? &store : nullptr);
  context_.monitor().begin_phase("criu_dump", "criu");
  dump_processes(streams);
  describe(std::move(streams));
}

void FrozenJob::start_criu() {
  dump_.reset();
  dump_.emplace(capture_.criu_, journal_.make_work_directory(),
                CriuDump::Subject{journal_.root, find_sockets(survey_.pids()).talks_to_itself,
                                  find_attachments(survey_.pids())},
                context_.pipeline);
  journal_.criu = process_status(dump_->criu_pid()).value_or(ProcessStatus()).id;
  journal_.write();
}

void FrozenJob::choose_engine() {
  bool& streaming = capture_.streaming_;
  gpu_.place_near(survey_.inventory);
  gpu_.free_kept_memory();
  streaming = streaming && try_to_arm(context_, gpu_, [&] { gpu_.arm_for_streaming(journal_.id); });
  if (!streaming) {
    Blockers blockers;
    check_room_in_ram(survey_, kUseStreamEngine, blockers);
    blockers.throw_if_any();
  }
  context_.report.engine = survey_.cuda.empty() ? "none" : streaming ? "stream" : "driver";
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
  manifest_.host.criu = capture_.criu_.version;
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
      monitor.expect(capture_.streaming_ ? survey_.gpu_bytes() : 0);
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
