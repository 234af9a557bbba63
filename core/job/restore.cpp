#include "core/job/restore.h"

#include <fmt/core.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <list>

#include "core/base/log.h"
#include "core/base/scope_exit.h"
#include "core/job/arrival.h"
#include "core/job/halt.h"
#include "core/pipeline/verify.h"
#include "core/criu/restore.h"
#include "core/os/host.h"
#include "core/process/listeners.h"
#include "core/process/shared_files.h"
#include "core/os/tracee.h"

namespace ckpt {
namespace {

// A held thread may own a lock, such as malloc's, that the driver's thread needs.
constexpr std::chrono::seconds kHoldStallLimit(10);
constexpr Duration kLingerTimeMax = std::chrono::seconds(70);

class Restore {
 public:
  Restore(const Context& context, SnapshotRef& source, const RestoreRequest& request)
      : context_(context), source_(source), request_(request), monitor_(context.monitor()) {}

  void run() {
    monitor_.begin_phase("preflight", "ckpt");
    const auto criu = run_detached([chosen = context_.settings.criu] { return find_criu(chosen); });
    snapshot_ = source_.open(Trust::kMustBeOurs);
    auto unneeded = std::async(std::launch::async, verify_unneeded_records,
                               std::ref(context_.pipeline), std::ref(snapshot_));
    look_before_building(criu);
    unneeded.get();

    ::prctl(PR_SET_CHILD_SUBREAPER, 1);
    placement_.namespaces.shown = create_output_files(manifest(), request_.redirections);
    const Namespaces namespaces = Namespaces::create(placement_.namespaces);
    take_in_hand(namespaces);
    const Reattachment attachments(manifest(), request_.redirections, namespaces);
    PlacedSharedFiles shared_files(context_.pipeline, namespaces);
    shared_files.place(snapshot_);
    journal_.write();
    try {
      GpuJob gpu(context_.pipeline, journal_.cuda, journal_.gpus);
      build_processes(criu.get(), namespaces, attachments, gpu);
      fill_gpu(gpu);
      write_pid_file();
      if (is_arriving()) complete_arrival(journal_);
    } catch (...) {
      const Error error = current_error();
      journal_.step = Journal::Step::kBuilding;
      end_job(context_.storage, journal_);
      while (::waitpid(-1, nullptr, WNOHANG | __WALL) > 0) {
      }
      if (error.outcome() != Outcome::kDied && error.outcome() != Outcome::kPaused) throw;
      throw Error(Outcome::kUndone, error.what(), "The snapshot is unharmed: restore it again.");
    }
    shared_files.keep();
    if (!is_arriving()) journal_.close(context_.storage);
    context_.report.pid = journal_.top_process();
  }

 private:
  const Manifest& manifest() const { return snapshot_.manifest; }

  bool is_arriving() const { return !request_.arrival.empty(); }

  void look_before_building(const std::shared_future<CriuProgram>& criu) {
    context_.report.engine = manifest().engine;
    context_.report.note_sizes(manifest());
    require_privileges(true);
    sweep_journals(context_.storage);
    keep_pids_free(pids_of(manifest()));
    Blockers blockers;
    // So that cuInit runs beside CRIU.
    if (!manifest().host.driver.empty()) blockers.attempt([] { Driver::instance(); });
    placement_ = plan_placement(snapshot_, request_.placement, context_.settings.gpus, blockers);
    if (blockers.empty() && !manifest().host.driver.empty()) {
      blockers.attempt([&] {
        reserve_gpu_room(moved(gpu_needs(manifest()), placement_.gpus),
                         context_.settings.wait_for_gpu);
      });
    }

    blockers.attempt([&] { criu.get(); });
    check_outputs(manifest(), request_, blockers);
    blockers.throw_if_any();
  }

  void take_in_hand(const Namespaces& namespaces) {
    const bool own_pids = namespaces.init() != 0;
    journal_ = {.step = Journal::Step::kBuilding,
                .root = own_pids ? namespaces.init() : manifest().processes[0].pid,
                .gpus = placement_.gpus,
                .id = manifest().id,
                .source = source_.directory().value_or(""),
                .remote = source_.directory() ? "" : source_.name(),
                .arrival = request_.arrival};
    std::vector<pid_t> pids = {journal_.root};
    for (const ProcessInfo& process : manifest().processes) {
      if (!own_pids) pids.push_back(process.pid);
      if (process.driver_thread != 0) add_cuda_process(process);
    }
    locks_.emplace_back(pids);
    if (own_pids && !request_.placement.clone) {
      log::note("the job's PIDs are taken, so it gets a PID namespace of its own");
    }
    for (const GpuMove& move : placement_.gpus) log::detail(move.from + " becomes " + move.to);
  }

  void add_cuda_process(const ProcessInfo& process) {
    const std::vector<StreamInfo>& streams = manifest().streams;
    const auto image = std::find_if(streams.begin(), streams.end(), [&](const StreamInfo& stream) {
      return stream.kind == StreamKind::kGpuImage && stream.pid == process.pid;
    });
    if (image == streams.end()) throw damage(source_.name(), "a process's GPU image is missing");
    image_bytes_.push_back(image->bytes);
    journal_.cuda.push_back({{process.pid},
                             process.driver_thread,
                             process.gpu_memory,
                             static_cast<std::uint32_t>(image - streams.begin())});
  }

  void build_processes(const CriuProgram& program, const Namespaces& namespaces,
                       const Reattachment& attachments, GpuJob& gpu) {
    monitor_.begin_phase("criu_restore", "criu");
    monitor_.expect(manifest().raw_bytes());
    gpu.place_near(placement_.inventory);
    const std::size_t read_ahead = context_.read_ahead_bytes();
    namespaces.run([&] {
      make_socket_directories(manifest().listeners, manifest().processes[0].uid);
      // The source of a migration is paused meanwhile.
      free_ports(manifest().listeners, is_arriving() ? Duration(0) : kLingerTimeMax);
    });
    const Path directory = journal_.make_work_directory();
    CriuRestore criu(program, directory, context_.pipeline, snapshot_, namespaces, attachments,
                     read_ahead / 3);
    journal_.criu = process_status(criu.criu_pid()).value_or(ProcessStatus()).id;
    journal_.write();
    gpu.prefetch(snapshot_.chunks.extents, *snapshot_.chunks.records, image_bytes_,
                 read_ahead / 3 * 2);
    PidMap pids;
    criu.run([&](const PidMap& built) {
      pids = built;
      for (const ProcessInfo& process : manifest().processes) {
        const auto status =
            pids.contains(process.pid) ? process_status(pids[process.pid]) : std::nullopt;
        if (!status || status->has_ended()) continue;
        journal_.processes.push_back(status->id);
        if (namespaces.init() != 0) locks_.emplace_back(std::vector{status->id.pid});
      }
      check_restored_files(manifest(), Survey{journal_.processes}.pids(),
                           std::filesystem::canonical(directory));
      gpu.identify(pids);
      journal_.cuda = gpu.processes();
      journal_.write();
    });
    attachments.finish(pids);

    // Otherwise `recover` could not go on from here, and is to end the job.
    if (!source_.directory() || is_arriving()) return;
    journal_.step = Journal::Step::kBuilt;
    journal_.write();
  }

  // Only the driver's threads run until every chunk has passed its check, so a job whose snapshot
  // turns out to be damaged has done nothing.
  std::list<Tracee> continue_driver_threads_only() const {
    std::list<Tracee> held;
    std::set<pid_t> driver_threads;
    for (const CudaProcess& process : journal_.cuda) driver_threads.insert(process.driver_thread);
    for (const ProcessId& id : journal_.processes) {
      if (driver_threads.empty() || !is_alive(id)) continue;
      for (const pid_t thread : threads_of(id.pid)) {
        if (!driver_threads.contains(thread))
          held.emplace_back(thread,
                            is_arriving() ? Tracee::Fate::kDiesWithUs : Tracee::Fate::kGoesFree);
      }
    }

    for (const ProcessId& id : journal_.processes) send_signal(id, SIGCONT);
    return held;
  }

  void fill_gpu(GpuJob& gpu) {
    if (journal_.cuda.empty() && is_arriving()) return;
    std::list<Tracee> held = continue_driver_threads_only();
    if (journal_.cuda.empty()) return;
    // Killed while they are still held.
    ScopeExit kill_on_failure([&] {
      for (const ProcessId& id : journal_.processes) send_signal(id, SIGKILL);
    });
    monitor_.begin_phase("gpu_restore", "gpu");
    WaitNotice progress("the driver");
    gpu.restore(context_.settings.wait_for_gpu, throw_if_interrupted, [&] {
      throw_if_interrupted();
      progress.tick(monitor_.gauges().plain_bytes + monitor_.gauges().stored_bytes);
      const bool stuck =
          progress.stalled_for() > kHoldStallLimit && monitor_.gauges().storage_requests == 0;
      if (stuck && is_arriving()) {
        throw Error(Outcome::kUndone,
                    "the driver cannot restore the job while its threads are held",
                    "Migrate it again.");
      }
      if (!is_arriving() && (stuck || gpu.has_checked_all())) held.clear();
    });
    monitor_.begin_phase("unlock", "gpu");
    if (!is_arriving()) held.clear();
    gpu.unlock();
    gpu.disarm();
    gpu.expect_state(GpuState::kRunning);
    if (is_arriving()) stop_processes(journal_.processes, [&] { held.clear(); });
    kill_on_failure.dismiss();
  }

  void write_pid_file() const {
    if (!request_.pid_file) return;
    replace_text(*request_.pid_file, fmt::format("{}\n", journal_.top_process()), false, 0644);
  }

  const Context& context_;
  SnapshotRef& source_;
  const RestoreRequest& request_;
  Monitor& monitor_;
  Snapshot snapshot_;
  Placement placement_;
  std::vector<JobLock> locks_;
  Journal journal_;
  std::vector<std::uint64_t> image_bytes_;  // of each CUDA process
};

}  // namespace

void check_outputs(const Manifest& manifest, const RestoreRequest& request, Blockers& blockers) {
  const Redirections& redirections = request.redirections;
  for (const auto& file :
       {request.pid_file, redirections.standard_output, redirections.standard_error}) {
    if (!file || ::access(file->c_str(), W_OK) == 0 ||
        ::access(file->parent_path().c_str(), W_OK) == 0)
      continue;
    const Error error = os_error("write " + file->string(), errno);
    blockers.add({0, error.what(), error.remedy()});
  }
  blockers.add(homeless_logs(manifest, redirections));
}

void restore(const Context& context, SnapshotRef& source, const RestoreRequest& request) {
  Restore(context, source, request).run();
}

}  // namespace ckpt
