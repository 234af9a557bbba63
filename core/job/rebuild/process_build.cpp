#include "core/job/rebuild/process_build.h"

#include <fmt/core.h>

#include <csignal>

#include "core/base/log.h"
#include "core/base/ranges.h"
#include "core/os/host.h"

namespace ckpt {
namespace {

constexpr unsigned kThreadsForEarlyReads = 8;
// What an NVMe drive reads in the one or two seconds that pass before the GPU can take anything.
constexpr std::uint64_t kEarlyReadBytesMax = 6 * kGiB;

// So that its parent hears of the same signal. A thread takes its own signals before those of its
// process, and so before the SIGSTOP from CRIU, which still serves if this one is ignored.
void repeat_stop_signal(pid_t pid, int signal) {
  if (signal == SIGTSTP || signal == SIGTTIN || signal == SIGTTOU) ::tgkill(pid, pid, signal);
}

}  // namespace

std::vector<CudaProcess> cuda_processes_of(const Manifest& manifest, const std::string& name) {
  std::vector<CudaProcess> found;
  for (const ProcessInfo& process : manifest.processes) {
    if (process.driver_thread == 0) continue;
    const auto image = std::ranges::find_if(manifest.streams, [&](const StreamInfo& stream) {
      return stream.kind == StreamKind::kGpuImage && stream.pid == process.pid;
    });
    if (image == manifest.streams.end()) throw damage(name, "a process's GPU image is missing");
    found.push_back({{process.pid},
                     process.driver_thread,
                     process.gpu_memory,
                     static_cast<std::uint32_t>(image - manifest.streams.begin())});
  }
  return found;
}

bool barely_fits(const Snapshot& snapshot) {
  constexpr std::uint64_t kOwnBytesMax = 256 * kMiB;
  std::set<RecordLocation> seen;
  std::uint64_t least = 0;
  std::uint64_t most = 0;
  for (const Extent& extent : snapshot.chunks.extents) {
    if (snapshot.manifest.streams[extent.stream].kind != StreamKind::kCriuFile || extent.is_zero())
      continue;
    most += extent.length;
    if (seen.insert(extent.record).second) least += extent.length;
  }
  const std::uint64_t room = free_memory(::getpid());
  return least <= room + kOwnBytesMax / 4 && room < most + kOwnBytesMax;
}

void start_reading_early(const Context& context, const Snapshot& snapshot) {
  // It costs one more copy of those bytes.
  if (context.pipeline.threads() < kThreadsForEarlyReads) return;
  // The early fill of a GPU keeps the disk busy sooner, with direct reads, which are twice as fast.
  const std::uint64_t fillable = sum_of(snapshot.chunks.extents, [&](const Extent& extent) {
    return snapshot.manifest.streams[extent.stream].gpus.empty() ? 0 : extent.record.bytes;
  });
  if (fillable > kEarlyReadBytesMax) return;
  std::uint64_t room = std::min(kEarlyReadBytesMax, context.memory_budget() / 4);
  std::vector<RecordLocation> records;
  std::set<RecordLocation> seen;
  for (const StreamKind kind :
       {StreamKind::kCriuFile, StreamKind::kGpuImage, StreamKind::kDeviceMemory}) {
    for (const Extent& extent : snapshot.chunks.extents) {
      if (snapshot.manifest.streams[extent.stream].kind != kind) continue;
      if (extent.record.bytes > room) break;
      if (extent.is_zero() || !seen.insert(extent.record).second) continue;
      room -= records.emplace_back(extent.record).bytes;
    }
  }
  snapshot.chunks.records->expect(std::move(records));
}

void note_processes(const Manifest& manifest, const PidMap& pids, Journal& journal) {
  for (const ProcessInfo& process : manifest.processes) {
    const auto status =
        pids.contains(process.pid) ? process_status(pids.at(process.pid)) : std::nullopt;
    if (!status || status->has_ended()) continue;
    journal.processes.push_back(status->id);
    if (!process.is_stopped) continue;
    journal.stopped.push_back(status->id);
    repeat_stop_signal(status->id.pid, process.stop_signal);
    log::note(
        fmt::format("process {} was stopped when it was saved, and stays so", status->id.pid));
  }
  for (CudaProcess& process : journal.cuda) {
    process.id = status_or_blank(pids.at(process.id.pid)).id;
    process.driver_thread = thread_by_inner_id(process.id.pid, process.driver_thread);
  }
}

}  // namespace ckpt
