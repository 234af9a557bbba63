#include "core/job/capture/process_dump.h"

#include <algorithm>

#include "core/base/log.h"
#include "core/engine/parking/arbiter_client.h"
#include "core/gpu/device_users.h"
#include "core/job/preflight/save_checks.h"

namespace ckpt {
namespace {

constexpr int kFreezeTriesMax = 5;

}  // namespace

ProcessDump::ProcessDump(const Context& context, Survey& survey, Journal& journal, bool with_trial,
                         const LatePlan& late)
    : context_(context), survey_(survey), journal_(journal), with_trial_(with_trial), late_(late) {
  prepare_processes();
  start_criu();
}

void ProcessDump::prepare_processes() const {
  for (const ProcessId& id : survey_.processes) {
    if (is_viable(id) && holds_useless_devices(survey_, id)) drop_gpu_devices(id);
  }
  prepare_for_dump(survey_.processes);
}

void ProcessDump::start_criu() {
  trial_.reset();
  dump_.reset();
  directory_ = context_.journals.make_work_directory(journal_);
  CriuDump::Subject subject = dump_subject_of(survey_.resources);
  subject.keeps_connections |= survey_.has_other_nodes;
  if (context_.may_store_late) subject.late = late_;
  dump_ = context_.criu.start_dump(context_.pipeline, directory_, subject);
  journal_.criu = dump_->process();
  context_.journals.write(journal_);
  if (with_trial_) trial_.emplace(context_, *dump_, survey_.resources, directory_);
}

// CRIU cannot freeze a tree in which a process is just ending, as data loaders' workers keep doing.
// Nor can it keep the kernel from delivering between the job's sockets while it reads them.
void ProcessDump::freeze_with_retries(ChunkStore& store, std::vector<StreamInfo>& streams) {
  for (int tries = 1;; ++tries) {
    end_arbiters_among(process_tree(journal_.root));
    // Workers may have been forked meanwhile. Any from now on inherit no devices.
    refresh_processes(context_, survey_);
    prepare_processes();
    settle_inner_connections(survey_.resources.sockets);
    const std::size_t before = streams.size();
    try {
      return dump_->freeze(store, streams);
    } catch (const Error& error) {
      const bool may_pass = streams.size() == before || error.id() == ErrorId::kJobChanged;
      if (!may_pass || tries == kFreezeTriesMax || context_.cancellation().is_requested()) throw;
      log::detail(error.what());
    }
    if (streams.size() > before) {
      trial_.reset();
      dump_.reset();
      store.forget_streams_from(static_cast<std::uint32_t>(before));
      streams.resize(before);
    }
    survey_.resources = survey_resources(survey_.pids());
    start_criu();
  }
}

Manifest ProcessDump::capture(Route& route, Shares<Capture>& captures,
                              std::vector<StreamInfo> gpu_streams) {
  context_.monitor().begin_phase("criu_dump", "criu");
  for (const CudaProcess& process : survey_.cuda) shelve_nvml_devices(process);
  const std::uint64_t frozen_at = wall_time();
  // No spool has room for what was to be stored late, even if it now cannot wait after all.
  freeze_with_retries(late_.bytes > 0 ? route.late_store() : route.host_store(), gpu_streams);

  // Its CPU threads ran until CRIU froze them. Now the job is exactly what CRIU saw.
  const Clock::time_point dumped = Clock::now();
  const Survey frozen = survey_tree(journal_.root);
  // The GPU's streams of a process that has died meanwhile may be cut short, and fit no process.
  for (const CudaProcess& process : survey_.cuda) {
    if (!is_viable(process.id) || std::ranges::count(frozen.processes, process.id) == 0)
      throw death_of(process.id.pid);
  }
  std::vector<ProcessId> living = {frozen.processes.at(0)};
  std::copy_if(frozen.processes.begin() + 1, frozen.processes.end(), std::back_inserter(living),
               is_viable);
  JobResources& resources = resources_ = survey_resources(frozen.pids());
  resources.probed_threads = dump_->probed_threads();
  resources.watched_paths = dump_->watched_paths();
  if (survey_.has_other_nodes) resources.tcp_positions = dump_->tcp_positions();
  Blockers blockers = context_.blockers();
  check_frozen(resources, context_.privileges, blockers);
  if (!blockers.empty()) throw Error(blockers.list()).as(Outcome::kUndone);
  journal_.processes = frozen.processes;
  journal_.stopped = survey_.stopped;
  Manifest manifest = describe_job(survey_, SnapshotKind::kJob, context_.report.engine.value());
  manifest.id = journal_.id;
  manifest.frozen = frozen_at;
  manifest.host.criu = context_.criu.version();
  manifest.streams = std::move(gpu_streams);
  describe_resources(resources, manifest);
  // Only after the checks, since reading a file that the job watches gives it an event. The job's
  // pages are on their way to the store meanwhile.
  captures.each(&Capture::after_freeze, resources);
  context_.monitor().trace().span(Stage::kCriu, "survey", dumped);
  if (trial_) trial_->run(manifest, frozen.pids());
  dump_->drain(manifest.streams);
  captures.each(&Capture::capture, resources, route.late_store(), route.host_store(), manifest);
  // CRIU does not notice a kill once it has the pages, and /proc then tells little of the process.
  for (const ProcessId& process : living) {
    if (!is_viable(process)) throw death_of(process.pid);
  }
  return manifest;
}

void ProcessDump::store_late() {
  if (late_.bytes == 0 || !context_.may_store_late) return;
  context_.monitor().begin_phase("host_drain", "storage");
  context_.monitor().expect(late_.bytes);
  dump_->store_late();
}

}  // namespace ckpt
