#include "core/job/save.h"

#include <fmt/core.h>

#include <algorithm>
#include <csignal>

#include "core/base/log.h"
#include "core/job/dumpable.h"
#include "core/job/pause.h"
#include "core/job/recover.h"
#include "core/process/attachments.h"
#include "core/process/criu_dump.h"
#include "core/process/shared_files.h"
#include "core/process/sockets.h"

namespace ckpt {
namespace {

constexpr const char* kUsualSpool = "/dev/shm";

constexpr int kFreezeTriesMax = 5;

class Save {
 public:
  Save(const Context& context, const SaveRequest& request)
      : context_(context), request_(request), monitor_(context.monitor()) {}

  void run() {
    monitor_.begin_phase("preflight", "ckpt");
    survey_ = survey_tree(request_.pid);
    const JobLock lock = look_before_touching();
    journal_ = {.root = request_.pid,
                .processes = survey_.processes,
                .cuda = survey_.cuda,
                .id = random_id(),
                .destination = request_.destination};
    if (const std::optional<Path> directory = spool_directory())
      journal_.spool = *directory / journal_.id;

    run_or_roll_back(context_, journal_,
                     [this] { request_.stop ? save_and_stop() : save_and_go_on(); });
    if (request_.stop) {
      end_job(context_, journal_);
    } else {
      journal_.close(context_.storage);
    }
  }

 private:
  JobLock look_before_touching() {
    require_privileges(true);
    Blockers blockers;
    sweep_journals(context_.storage);
    JobLock lock(survey_.pids());

    const auto criu = run_detached([chosen = context_.settings.criu] { return find_criu(chosen); });
    survey_gpu_use(survey_, blockers);
    check_dumpable(survey_, blockers);
    expected_bytes_ = survey_.gpu_bytes() + survey_.host_bytes();
    destination_ = check_destination(context_, request_.destination, request_.replace,
                                     expected_bytes_, blockers);
    blockers.attempt([&] { check_criu_suits(criu_ = criu.get(), survey_); });
    blockers.throw_if_any();
    streaming_ = may_use_agent(context_, survey_);
    return lock;
  }

  // A job that is to run on waits only for the capture, if that can go to memory.
  std::optional<Path> spool_directory() const {
    if (request_.stop || destination_.in_memory) return std::nullopt;
    const Path directory = context_.settings.spool.value_or(kUsualSpool);
    const DestinationFacts spool = context_.storage.examine(directory / journal_.id, false);
    const std::uint64_t in_job = streaming_ ? 0 : survey_.gpu_bytes();
    const std::uint64_t room =
        spool.in_memory
            ? std::min(spool.free_bytes, minus_or_zero(context_.memory_budget(), in_job))
            : spool.free_bytes;
    if (spool.blockers.empty() && (spool.in_memory || context_.settings.spool) &&
        room >= expected_bytes_ + expected_bytes_ / 16) {
      return directory;
    }
    log::note(
        fmt::format("the job stays paused while it is written: a spool of {} does not fit in "
                    "{} within --host-mem",
                    format_size(expected_bytes_), directory.string()));
    return std::nullopt;
  }

  // Stores the whole job through `store`, and leaves it frozen until `dump` lets go.
  std::vector<Extent> capture(GpuJob& gpu, ChunkStore& store, std::optional<CriuDump>& dump) {
    monitor_.begin_phase("prepare", "ckpt");
    make_dumpable(survey_);
    start_criu(dump);

    gpu.place_near(survey_.inventory);
    gpu.free_kept_memory();
    streaming_ =
        streaming_ && try_to_arm(context_, gpu, [&] { gpu.arm_for_streaming(journal_.id); });
    if (!streaming_) {
      Blockers blockers;
      check_room_in_ram(survey_, kUseStreamEngine, blockers);
      blockers.throw_if_any();
    }
    const char* engine = survey_.cuda.empty() ? "none" : streaming_ ? "stream" : "driver";
    context_.report.engine = engine;
    dump->wait_until_ready();

    paused_at_ = Clock::now();
    monitor_.expect(expected_bytes_);
    std::vector<StreamInfo> streams =
        vacate_gpu(context_, survey_, journal_, gpu, streaming_ ? &store : nullptr);
    monitor_.begin_phase("criu_dump", "criu");
    dump_processes(dump, store, streams);

    manifest_ = describe_job(survey_, SnapshotKind::kJob, engine);

    manifest_.streams = std::move(streams);
    describe_frozen_job(store);

    if (!request_.stop) dump->release();
    return store.drain();
  }

  void start_criu(std::optional<CriuDump>& dump) {
    dump.reset();
    dump.emplace(criu_, journal_.make_work_directory(),
                 CriuDump::Subject{request_.pid, find_sockets(survey_.pids()).talks_to_itself,
                                   find_attachments(survey_.pids())},
                 context_.pipeline);
    journal_.criu = process_status(dump->criu_pid()).value_or(ProcessStatus()).id;
    journal_.write();
  }

  // CRIU cannot freeze a tree in which a process is just ending, as data loaders' workers keep
  // doing.
  void dump_processes(std::optional<CriuDump>& dump, ChunkStore& store,
                      std::vector<StreamInfo>& streams) {
    for (int tries = 1;; ++tries) {
      // Workers may have been forked meanwhile. Any from now on inherit no devices.
      look_again(survey_);
      make_dumpable(survey_);
      const std::size_t before = streams.size();
      try {
        return dump->capture(store, streams);
      } catch (const Error& error) {
        if (streams.size() > before || tries == kFreezeTriesMax || was_interrupted()) throw;
        log::detail(error.what());
      }
      start_criu(dump);
    }
  }

  // Frozen, the job is exactly what CRIU saw.
  void describe_frozen_job(ChunkStore& store) {
    const Survey frozen = survey_tree(request_.pid);
    journal_.processes = frozen.processes;
    manifest_.host.criu = criu_.version;
    manifest_.attachments = find_attachments(frozen.pids());
    manifest_.listeners = find_sockets(frozen.pids()).listeners;
    const std::vector<HeldFile> files = find_held_files(frozen.pids(), manifest_.attachments);
    if (auto lost = unreachable_files(files); !lost.empty()) throw Error(std::move(lost));
    manifest_.needed_files = describe_needed_files(context_.pipeline, files);
    manifest_.shared_files = store_shared_files(context_.pipeline, files, store, manifest_.streams);
  }

  void commit(SnapshotWriter& writer, const std::vector<Extent>& extents) {
    monitor_.begin_phase("commit", "storage");
    throw_if_interrupted();
    writer.commit(manifest_, extents);
    context_.report.raw_bytes = manifest_.raw_bytes();
    context_.report.stored_bytes = manifest_.stored_bytes();
  }

  Compression compression() const {
    return compression_for(context_, destination_, expected_bytes_);
  }

  std::unique_ptr<SnapshotWriter> create_destination() const {
    return context_.storage.create(request_.destination, journal_.id, request_.replace);
  }

  void save_and_stop() {
    const std::unique_ptr<SnapshotWriter> writer = create_destination();
    ChunkStore store(context_.pipeline, *writer, compression());
    GpuJob gpu(context_.pipeline, survey_.cuda);
    std::optional<CriuDump> dump;
    commit(*writer, capture(gpu, store, dump));

    // While CRIU still holds the job, so that it never runs past its snapshot.
    monitor_.begin_phase("stop", "ckpt");
    journal_.step = Journal::Step::kEnding;
    try {
      journal_.write();
    } catch (const Error& error) {
      log::detail(error.what());  // the snapshot is durable, so there is nothing left to protect
    }
    for (const ProcessId& id : journal_.processes) send_signal(id, SIGKILL);
    context_.report.paused_seconds = seconds_since(paused_at_);
  }

  void save_and_go_on() {
    const bool spooled = !journal_.spool.empty();
    const std::unique_ptr<SnapshotWriter> writer = create_destination();
    const std::unique_ptr<SnapshotWriter> spool =
        spooled ? context_.storage.create(journal_.spool, journal_.id, false) : nullptr;
    SnapshotWriter& first = spooled ? *spool : *writer;

    StoredChunks captured;
    std::optional<Error> not_running;
    {
      ChunkStore store(context_.pipeline, first, spooled ? Compression::kNever : compression());
      GpuJob gpu(context_.pipeline, survey_.cuda);
      std::optional<CriuDump> dump;
      captured.extents = capture(gpu, store, dump);
      captured.records = first.read_back();
      not_running = go_on(gpu, captured);
    }

    // The snapshot is all the more valuable if the job did not come back.
    if (spooled) {
      monitor_.begin_phase("write", "storage");
      monitor_.expect(manifest_.raw_bytes());
      ChunkStore store(context_.pipeline, *writer, compression());
      store.copy_from(captured);
      captured.extents = store.drain();
    }
    commit(*writer, captured.extents);
    if (not_running) throw_with_snapshot_kept(*not_running);
  }

  // Returns why the job does not run, if that is no fault of the snapshot.
  std::optional<Error> go_on(GpuJob& gpu, StoredChunks& captured) {
    try {
      std::vector<std::uint64_t> image_bytes;
      for (const CudaProcess& process : survey_.cuda) {
        image_bytes.push_back(manifest_.streams[process.stream].bytes);
      }
      if (!survey_.cuda.empty()) {
        monitor_.begin_phase("gpu_restore", "gpu");
        monitor_.expect(streaming_ ? survey_.gpu_bytes() : 0);
        gpu.prefetch(captured.extents, *captured.records, image_bytes, context_.read_ahead_bytes());
        gpu.restore(context_.settings.wait_for_gpu, nullptr, nullptr);
        monitor_.begin_phase("unlock", "gpu");
        gpu.unlock();
      }
      context_.report.paused_seconds = seconds_since(paused_at_);
      gpu.disarm();
      gpu.expect_state(GpuState::kRunning);
      return std::nullopt;
    } catch (const Error& error) {
      // Anything else may mean that the snapshot cannot be read back.
      if (error.outcome() != Outcome::kRefused && error.outcome() != Outcome::kDied) throw;
      return error;
    }
  }

  // After a death the rollback follows, to release the survivors.
  [[noreturn]] void throw_with_snapshot_kept(const Error& error) const {
    const Error kept(
        error.outcome(),
        fmt::format("{}; the snapshot {} is complete", error.what(), request_.destination.string()),
        error.remedy());
    throw error.outcome() == Outcome::kRefused ? as_paused(kept, journal_) : kept;
  }

  const Context& context_;
  const SaveRequest& request_;
  Monitor& monitor_;
  Survey survey_;
  CriuProgram criu_;
  DestinationFacts destination_;
  std::uint64_t expected_bytes_ = 0;
  bool streaming_ = false;

  Journal journal_;
  Manifest manifest_;
  Clock::time_point paused_at_;
};

}  // namespace

void save(const Context& context, const SaveRequest& request) {
  context.report.pid = request.pid;
  Save(context, request).run();
}

}  // namespace ckpt
