#include "core/gpu/sharing.h"

#include <fmt/core.h>
#include <linux/kcmp.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <set>

#include "core/gpu/device_users.h"

namespace ckpt {

namespace {

constexpr std::uint64_t kFirstDriverWithIpc = 610;
constexpr const char* kRemedy =
    "Have --before destroy the job's NCCL communicators and close its IPC handles. From driver "
    "610, launching it with NVIDIA's `cuda-checkpoint --launch-job` also lifts this check.";

bool has_job_file(pid_t pid) {
  const std::string environment = read_text(proc_path(pid, "environ")).value_or("");
  return environment.find("CUDA_CHECKPOINT_JOB_FILE=") != std::string::npos;
}

std::vector<pid_t> unable_to_share(const std::vector<CudaProcess>& cuda,
                                   const Inventory& inventory) {
  const bool driver_can = leading_number(inventory.driver_version) >= kFirstDriverWithIpc;
  std::vector<pid_t> pids;
  for (const CudaProcess& process : cuda) {
    if (!driver_can || !has_job_file(process.id.pid)) pids.push_back(process.id.pid);
  }
  return pids;
}

// What a process has that CUDA IPC or NCCL would also give to its partners.
struct Links {
  pid_t pid = 0;
  bool is_copy = false;
  std::set<std::string> files;
  std::vector<OpenFile> devices;

  explicit Links(pid_t process)
      : pid(process),
        is_copy(process_status(pid).value_or(ProcessStatus()).forked_without_exec),
        devices(open_devices_of(process)) {
    for (const MemoryRegion& region : memory_map_of(pid)) {
      if (region.path.starts_with("/dev/shm/cuda.shm.") ||
          region.path.starts_with("/dev/shm/nccl-")) {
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

std::vector<Blocker> imported_gpu_memory(GpuHost& host, const std::vector<CudaProcess>& cuda,
                                         const Inventory& inventory) {
  const std::vector<pid_t> pids = unable_to_share(cuda, inventory);
  if (pids.empty()) return {};
  std::vector<Blocker> blockers;
  for (const auto& [pid, bytes] : host.imported_bytes(pids)) {
    blockers.push_back({pid,
                        fmt::format("process {} has opened {} of another process's GPU memory, "
                                    "which driver {} could not restore",
                                    pid, format_size(bytes), inventory.driver_version),
                        kRemedy});
  }
  return blockers;
}

std::vector<Blocker> shared_gpu_memory(GpuHost& host, const std::vector<CudaProcess>& cuda,
                                       const Inventory& inventory) {
  std::vector<Blocker> blockers = imported_gpu_memory(host, cuda, inventory);
  std::set<pid_t> others;
  for (const Gpu& gpu : inventory.gpus) {
    for (const auto& [pid, bytes] : gpu.users) others.insert(pid);
  }
  for (const CudaProcess& process : cuda) others.erase(process.id.pid);
  if (cuda.size() + others.size() < 2) return blockers;
  std::vector<Links> earlier(others.begin(), others.end());
  for (const pid_t pid : unable_to_share(cuda, inventory)) {
    Links links(pid);
    for (const Links& other : earlier) {
      const std::optional<std::string> link = links.shared_with(other);
      if (!link) continue;
      blockers.push_back(
          {pid,
           fmt::format("processes {} and {} share GPU memory through {}, which driver {} cannot "
                       "checkpoint",
                       pid, other.pid, *link, inventory.driver_version),
           kRemedy});
      break;
    }
    earlier.push_back(std::move(links));
  }
  return blockers;
}

}  // namespace ckpt
