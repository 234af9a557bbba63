#include "core/job/capture/process_dump.h"

#include <algorithm>

#include "core/base/log.h"
#include "core/gpu/device_users.h"
#include "core/job/preflight/save_checks.h"
#include "core/process/shared_files.h"

namespace ckpt {
namespace {

constexpr int kFreezeTriesMax = 5;

}  // namespace

void ProcessDump::start() {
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
  dump_.reset();
  dump_ =
      context_.criu.start_dump(context_.pipeline, context_.journals.make_work_directory(journal_),
                               dump_subject_of(survey_.resources));
  journal_.criu = dump_->process();
  context_.journals.write(journal_);
}

// CRIU cannot freeze a tree in which a process is just ending, as data loaders' workers keep doing.
void ProcessDump::dump_with_retries(ChunkStore& store, std::vector<StreamInfo>& streams) {
  for (int tries = 1;; ++tries) {
    // Workers may have been forked meanwhile. Any from now on inherit no devices.
    refresh_processes(context_, survey_);
    prepare_processes();
    const std::size_t before = streams.size();
    try {
      return dump_->capture(store, streams);
    } catch (const Error& error) {
      if (streams.size() > before || tries == kFreezeTriesMax ||
          context_.cancellation().is_requested()) {
        throw;
      }
      log::detail(error.what());
    }
    survey_.resources = survey_resources(survey_.pids());
    start_criu();
  }
}

Manifest ProcessDump::capture(ChunkStore& store, std::vector<StreamInfo> gpu_streams) {
  context_.monitor().begin_phase("criu_dump", "criu");
  dump_with_retries(store, gpu_streams);

  // Its CPU threads ran until CRIU froze them. Now the job is exactly what CRIU saw.
  const Survey frozen = survey_tree(journal_.root);
  // The GPU's streams of a process that has died meanwhile may be cut short, and fit no process.
  for (const CudaProcess& process : survey_.cuda) {
    if (!is_viable(process.id) || std::ranges::count(frozen.processes, process.id) == 0)
      throw death_of(process.id.pid);
  }
  const JobResources resources = survey_resources(frozen.pids());
  journal_.processes = frozen.processes;
  Manifest manifest = describe_job(survey_, SnapshotKind::kJob, context_.report.engine.value());
  manifest.id = journal_.id;
  manifest.host.criu = context_.criu.version();
  manifest.streams = std::move(gpu_streams);
  describe_resources(context_.pipeline, resources, manifest);
  manifest.shared_files =
      store_shared_files(context_.pipeline, resources.files, store, manifest.streams);
  return manifest;
}

}  // namespace ckpt
