#include "core/job/restore.h"

#include <fmt/core.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <list>

#include "core/base/scope_exit.h"
#include "core/job/compatibility.h"
#include "core/job/recover.h"
#include "core/pipeline/verify.h"
#include "core/process/criu_restore.h"
#include "core/process/host.h"
#include "core/process/tracee.h"

namespace ckpt {
namespace {

// A held thread may own a lock, such as malloc's, that the driver's thread needs.
constexpr std::chrono::seconds kHoldStallLimit(10);

class Restore {
 public:
  Restore(const Context& context, const RestoreRequest& request)
      : context_(context), request_(request), monitor_(context.monitor()) {}

  void run() {
    monitor_.begin_phase("preflight", "ckpt");
    const auto criu = run_detached([chosen = context_.settings.criu] { return find_criu(chosen); });
    snapshot_ = context_.storage.open(request_.source, Storage::Trust::kMustBeOurs);
    auto unneeded = std::async(std::launch::async, verify_unneeded_records,
                               std::ref(context_.pipeline), std::ref(snapshot_));
    const JobLock lock = look_before_building(criu);
    unneeded.get();
    const Reattachment attachments(manifest(), request_.redirections);
    journal_.write();
    try {
      GpuJob gpu(context_.pipeline, journal_.cuda);
      build_processes(criu.get(), attachments, gpu);
      fill_gpu(gpu);
      write_pid_file();
    } catch (...) {
      const Error error = current_error();
      journal_.step = Journal::Step::kBuilding;
      end_job(context_, journal_);
      while (::waitpid(-1, nullptr, WNOHANG | __WALL) > 0) {
      }
      if (error.outcome() != Outcome::kDied && error.outcome() != Outcome::kPaused) throw;
      throw Error(Outcome::kUndone, error.what(), "The snapshot is unharmed: restore it again.");
    }
    journal_.close(context_.storage);
    context_.report.pid = journal_.root;
  }

 private:
  const Manifest& manifest() const { return snapshot_.manifest; }

  JobLock look_before_building(const std::shared_future<CriuProgram>& criu) {
    context_.report.engine = manifest().engine;
    context_.report.raw_bytes = manifest().raw_bytes();
    context_.report.stored_bytes = manifest().stored_bytes();
    journal_ = {.step = Journal::Step::kBuilding,
                .root = manifest().processes[0].pid,
                .id = manifest().id,
                .source = request_.source};
    std::vector<pid_t> pids;
    for (const ProcessInfo& process : manifest().processes) {
      pids.push_back(process.pid);
      if (process.driver_thread != 0) add_cuda_process(process);
    }

    Blockers blockers;
    check_privileges(true, blockers);
    blockers.throw_if_any();
    sweep_journals(context_.storage);
    JobLock lock(pids);
    check_kind_and_cpu(manifest(), describe_host(), blockers);
    check_pids_free(manifest(), blockers);
    if (!journal_.cuda.empty()) {
      blockers.attempt([&] {
        Driver::instance();  // so that cuInit runs beside CRIU
        inventory_ = Inventory::take();
        check_gpus(manifest(), inventory_, blockers);
        if (blockers.empty())
          reserve_gpu_room(gpu_needs(manifest()), context_.settings.wait_for_gpu);
      });
    }
    blockers.attempt([&] { criu.get(); });
    if (request_.pid_file && ::access(request_.pid_file->parent_path().c_str(), W_OK) != 0) {
      const Error error = os_error("write " + request_.pid_file->string(), errno);
      blockers.add({0, error.what(), error.remedy()});
    }
    blockers.throw_if_any();
    return lock;
  }

  void add_cuda_process(const ProcessInfo& process) {
    const std::vector<StreamInfo>& streams = manifest().streams;
    const auto image = std::find_if(streams.begin(), streams.end(), [&](const StreamInfo& stream) {
      return stream.kind == StreamKind::kGpuImage && stream.pid == process.pid;
    });
    if (image == streams.end()) throw damage(request_.source, "a process's GPU image is missing");
    image_bytes_.push_back(image->bytes);
    journal_.cuda.push_back({{process.pid},
                             process.driver_thread,
                             process.gpu_memory,
                             static_cast<std::uint32_t>(image - streams.begin())});
  }

  void build_processes(const CriuProgram& program, const Reattachment& attachments, GpuJob& gpu) {
    monitor_.begin_phase("criu_restore", "criu");
    monitor_.expect(manifest().raw_bytes());
    ::prctl(PR_SET_CHILD_SUBREAPER, 1);
    gpu.place_near(inventory_);
    CriuRestore criu(program, journal_.make_work_directory(), context_.pipeline, snapshot_,
                     attachments, context_.read_ahead_bytes() / 3);
    journal_.criu = process_status(criu.criu_pid()).value_or(ProcessStatus()).id;
    journal_.write();
    gpu.prefetch(snapshot_.chunks.extents, *snapshot_.chunks.records, image_bytes_,
                 context_.read_ahead_bytes() / 3 * 2);
    criu.run([&] {
      for (const ProcessInfo& process : manifest().processes) {
        if (const auto status = process_status(process.pid))
          journal_.processes.push_back(status->id);
      }
      gpu.identify(journal_.processes);
      journal_.cuda = gpu.processes();
      journal_.write();
    });
    attachments.finish();
    journal_.step = Journal::Step::kBuilt;
    journal_.write();
  }

  // Only the driver's threads run until every chunk has passed its check, so a job whose snapshot
  // turns out to be damaged has done nothing.
  std::list<Tracee> continue_driver_threads_only() const {
    std::list<Tracee> held;
    for (const ProcessInfo& process : manifest().processes) {
      const bool ended = process_status(process.pid).value_or(ProcessStatus()).has_ended();
      for (const pid_t thread : process.threads) {
        if (!journal_.cuda.empty() && !ended && thread != process.driver_thread)
          held.emplace_back(thread);
      }
    }
    for (const ProcessId& id : journal_.processes) send_signal(id, SIGCONT);
    return held;
  }

  void fill_gpu(GpuJob& gpu) {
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
      if (stuck || gpu.has_checked_all()) held.clear();
    });
    monitor_.begin_phase("unlock", "gpu");
    held.clear();
    gpu.unlock();
    gpu.disarm();
    gpu.expect_state(GpuState::kRunning);
    kill_on_failure.dismiss();
  }

  void write_pid_file() const {
    if (!request_.pid_file) return;
    replace_text(*request_.pid_file, fmt::format("{}\n", journal_.root));
    ::chmod(request_.pid_file->c_str(), 0644);
  }

  const Context& context_;
  const RestoreRequest& request_;
  Monitor& monitor_;
  Snapshot snapshot_;
  Inventory inventory_;
  Journal journal_;
  std::vector<std::uint64_t> image_bytes_;  // of each CUDA process
};

}  // namespace

void restore(const Context& context, const RestoreRequest& request) {
  Restore(context, request).run();
}

}  // namespace ckpt
