#include "core/gpu/sharing.h"

#include <fmt/core.h>
#include <linux/kcmp.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

#include "core/gpu/device_users.h"

namespace ckpt {

namespace {

constexpr std::uint64_t kFirstDriverWithJobFiles = 610;
constexpr const char* kRemedy =
    "Start all of the job with `ckpt run --track -- COMMAND`. Or have --before destroy its NCCL "
    "communicators and close its IPC handles.";

// The last is of the tracker's making.
constexpr std::array<std::string_view, 3> kSharedFiles = {"/dev/shm/cuda.shm.", "/dev/shm/nccl-",
                                                          "/memfd:ckpt-shared-"};

// What a process has that CUDA IPC or NCCL would also give to its partners.
struct Links {
  pid_t pid = 0;
  bool is_copy = false;
  std::set<std::string> files;
  std::vector<OpenFile> devices;

  explicit Links(pid_t process)
      : pid(process),
        is_copy(status_or_blank(pid).forked_without_exec),
        devices(open_devices_of(process)) {
    for (const MemoryRegion& region : memory_map_of(pid)) {
      const auto is_start = [&](std::string_view start) { return region.path.starts_with(start); };
      if (std::ranges::any_of(kSharedFiles, is_start)) {
        files.insert(fmt::format("{} (inode {})", region.path, region.inode));
      }
    }
  }

  std::optional<std::string> shared_with(const Links& other) const {
    for (const std::string& file : files) {
      if (other.files.contains(file)) return file;
    }
    // An exported allocation is a descriptor that one process has passed to the other. Copies of
    // one process also have descriptors in common, such as NVML's.
    if (is_copy || other.is_copy) return std::nullopt;
    for (const OpenFile& ours : devices) {
      for (const OpenFile& theirs : other.devices) {
        if (ours.target == theirs.target &&
            ::syscall(SYS_kcmp, pid, other.pid, KCMP_FILE, ours.fd, theirs.fd) == 0) {
          return "a descriptor of " + ours.target;
        }
      }
    }
    return std::nullopt;
  }
};

}  // namespace

std::vector<Blocker> job_files(const std::vector<CudaProcess>& cuda, const Inventory& inventory) {
  if (leading_number(inventory.driver_version) < kFirstDriverWithJobFiles) return {};
  std::vector<Blocker> blockers;
  for (const CudaProcess& process : cuda) {
    const pid_t pid = process.id.pid;
    if (variable_of(pid, "CUDA_CHECKPOINT_JOB_FILE").value_or("").empty()) continue;
    blockers.push_back({pid,
                        fmt::format("process {} has CUDA_CHECKPOINT_JOB_FILE set, and ckpt cannot "
                                    "save what the driver keeps in that file",
                                    pid),
                        "Start the job without that variable. If it shares GPU memory, start it "
                        "with `ckpt run --track -- COMMAND`.",
                        ErrorId::kGpuMemoryShared});
  }
  return blockers;
}

std::vector<Blocker> imported_gpu_memory(GpuHost& host, const std::vector<pid_t>& pids) {
  if (pids.empty()) return {};
  std::vector<Blocker> blockers;
  for (const auto& [pid, bytes] : host.imported_bytes(pids)) {
    blockers.push_back({pid,
                        fmt::format("process {} has opened {} of another process's GPU memory, "
                                    "which the driver could not restore",
                                    pid, format_size(bytes)),
                        kRemedy, ErrorId::kGpuMemoryShared});
  }
  return blockers;
}

std::vector<Blocker> unrestorable_imports(GpuHost& host, const std::vector<CudaProcess>& cuda,
                                          const Inventory& inventory, const TrackedSharing& known) {
  if (!known.blockers.empty()) return known.blockers;
  if (std::vector<Blocker> files = job_files(cuda, inventory); !files.empty()) return files;
  std::vector<pid_t> pids;
  for (const CudaProcess& process : cuda) {
    if (!known.partners.contains(process.id.pid)) pids.push_back(process.id.pid);
  }
  return imported_gpu_memory(host, pids);
}

std::vector<Blocker> signs_of_sharing(const std::vector<CudaProcess>& cuda,
                                      const Inventory& inventory, const TrackedSharing& known) {
  std::set<pid_t> outsiders;
  for (const Gpu& gpu : inventory.gpus) {
    for (const auto& [pid, bytes] : gpu.users) outsiders.insert(pid);
  }
  for (const CudaProcess& process : cuda) outsiders.erase(process.id.pid);
  if (cuda.size() + outsiders.size() < 2) return {};
  std::vector<Blocker> blockers;
  std::vector<Links> earlier(outsiders.begin(), outsiders.end());
  for (const CudaProcess& process : cuda) {
    Links links(process.id.pid);
    for (const Links& other : earlier) {
      if (known.tracked.contains(links.pid) && known.tracked.contains(other.pid)) continue;
      const bool is_outside = outsiders.contains(other.pid);
      const std::optional<std::string> link = links.shared_with(other);
      if (!link) continue;
      const std::string why =
          is_outside ? fmt::format("and {} is not part of the job", other.pid)
                     : fmt::format("which driver {} cannot checkpoint", inventory.driver_version);
      blockers.push_back({links.pid,
                          fmt::format("processes {} and {} share GPU memory through {}, {}",
                                      links.pid, other.pid, *link, why),
                          is_outside ? kIncludeAllSharers : kRemedy, ErrorId::kGpuMemoryShared});
      break;
    }
    earlier.push_back(std::move(links));
  }
  return blockers;
}

}  // namespace ckpt
