#include "core/gpu/device_users.h"

#include <fcntl.h>
#include <linux/kcmp.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

#include "core/os/remote_call.h"

namespace ckpt {

namespace {

constexpr std::string_view kShelvedLink = "/memfd:ckpt-device:";
constexpr std::string_view kShelvedName = kShelvedLink.substr(kShelvedLink.find(':') + 1);

bool is_gpu_device(const std::string& path) {
  return path.find("/dev/nvidia") != std::string::npos && !path.starts_with(kShelvedLink);
}

std::uint64_t push_text(RemoteCaller& caller, const std::string& text) {
  return caller.push(text_bytes({text.c_str(), text.size() + 1}));
}

// The number is never free, so no other thread can get it.
void put_in_place_of(const OpenFile& file, RemoteCaller& caller, std::uint64_t fd) {
  caller.system_call("replace a descriptor of the GPU's", SYS_dup3,
                     {fd, static_cast<std::uint64_t>(file.fd),
                      static_cast<std::uint64_t>(file.flags & O_CLOEXEC)});
}

std::vector<MemoryRegion> mapped_devices_of(pid_t pid) {
  std::vector<MemoryRegion> regions = memory_map_of(pid);
  std::erase_if(regions, [](const MemoryRegion& region) { return !is_gpu_device(region.path); });
  return regions;
}

std::uint64_t protection_of(const MemoryRegion& region) {
  return (region.permissions[0] == 'r' ? PROT_READ : 0U) |
         (region.permissions[1] == 'w' ? PROT_WRITE : 0U);
}

void replace_devices(pid_t pid) {
  const char* purpose = "close the GPU's devices";
  Tracee thread(pid);
  // A child of vfork has its parent's very memory, until it runs another program.
  const ProcessStatus status = status_or_blank(pid);
  if (!status.forked_without_exec || ::syscall(SYS_kcmp, pid, status.parent, KCMP_VM, 0, 0) == 0)
    return;
  RemoteCaller caller(pid, thread);
  for (const MemoryRegion& region : mapped_devices_of(pid)) {
    caller.system_call(purpose, SYS_mmap,
                       {region.begin, region.end - region.begin, protection_of(region),
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, ~0ULL, 0});
  }
  // The numbers stay taken, since the driver's library still believes that they are its own.
  const std::uint64_t null = caller.system_call(
      purpose, SYS_open, {caller.push(bytes_of("/dev/null")), O_RDWR | O_CLOEXEC});
  for (const OpenFile& file : open_devices_of(pid)) put_in_place_of(file, caller, null);
  caller.system_call(purpose, SYS_close, {null});
}

}  // namespace

std::optional<std::pair<CudaProcess, GpuState>> as_cuda_process(
    GpuHost& host, ProcessId id, const std::vector<CudaProcess>& known,
    const std::shared_future<Inventory>& inventory, const Cancellation& cancellation) {
  const auto answer = [&](const auto& question) { return await_answer(question, cancellation); };
  try {
    const std::optional<GpuState> state = answer(host.state(id.pid));
    const pid_t thread = state ? answer(host.driver_thread(id.pid)) : 0;
    if (thread == 0) return std::nullopt;
    return {
        {{id, thread, answer(inventory).use_of(id.pid), static_cast<std::uint32_t>(known.size())},
         *state}};
  } catch (const Error&) {
    // Whatever the driver makes of a copy of a CUDA process, it is none itself.
    if (cancellation.is_requested() || !is_forked_worker(id.pid, known, answer(inventory))) throw;
    return std::nullopt;
  }
}

std::vector<OpenFile> open_devices_of(pid_t pid) {
  std::vector<OpenFile> files = open_files_of(pid);
  std::erase_if(files, [](const OpenFile& file) { return !is_gpu_device(file.target); });
  return files;
}

std::optional<std::string> gpu_device_held_by(pid_t pid) {
  if (const auto files = open_devices_of(pid); !files.empty()) return files[0].target;
  if (const auto regions = mapped_devices_of(pid); !regions.empty()) return regions[0].path;
  return std::nullopt;
}

bool is_forked_worker(pid_t pid, const std::vector<CudaProcess>& cuda, const Inventory& inventory) {
  if (inventory.names(pid)) return false;
  for (auto copy = process_status(pid); copy && copy->forked_without_exec;
       copy = process_status(copy->parent)) {
    const auto origin = std::ranges::find_if(
        cuda, [&](const CudaProcess& process) { return process.id.pid == copy->parent; });
    if (origin == cuda.end()) continue;
    const std::optional<ProcessStatus> thread = process_status(origin->driver_thread);
    return thread && thread->id.start_time <= copy->id.start_time;
  }
  return false;
}

void drop_gpu_devices(ProcessId id) {
  try {
    if (gpu_device_held_by(id.pid)) replace_devices(id.pid);
  } catch (const Error&) {
    if (is_viable(id)) throw;
  }
}

void shelve_nvml_devices(const CudaProcess& process) {
  const pid_t pid = process.id.pid;
  if (!status_or_blank(pid).forked_without_exec) return;
  const std::vector<OpenFile> devices = open_devices_of(pid);
  // Graphics and video keep state that would be lost, and they map the devices too.
  if (devices.empty() || !mapped_devices_of(pid).empty() ||
      libraries_named(memory_map_of(pid), "libnvidia-ml.so").empty())
    return;
  const char* purpose = "close NVML's devices";
  Tracee thread(process.driver_thread);
  RemoteCaller caller(pid, thread);
  for (const OpenFile& file : devices) {
    const std::uint64_t name = push_text(caller, std::string(kShelvedName) + file.target);
    const std::uint64_t fd = caller.system_call(purpose, SYS_memfd_create, {name, MFD_CLOEXEC});
    put_in_place_of(file, caller, fd);
    caller.system_call(purpose, SYS_close, {fd});
  }
}

void reopen_nvml_devices(const CudaProcess& process) {
  const pid_t pid = process.id.pid;
  std::vector<OpenFile> shelved = open_files_of(pid);
  std::erase_if(shelved,
                [](const OpenFile& file) { return !file.target.starts_with(kShelvedLink); });
  if (shelved.empty()) return;
  const char* purpose = "open NVML's devices";
  Tracee thread(process.driver_thread);
  RemoteCaller caller(pid, thread);
  for (const OpenFile& file : shelved) {
    const auto open = [&](const std::string& path) {
      const std::uint64_t access = path.starts_with("/dev/nvidia-caps/") ? O_RDONLY : O_RDWR;
      return caller.system_call(purpose, SYS_open, {push_text(caller, path), access | O_CLOEXEC});
    };
    const std::string device = file.target.substr(
        kShelvedLink.size(), file.target.rfind(" (deleted)") - kShelvedLink.size());
    std::uint64_t fd = 0;
    try {
      fd = open(device);
    } catch (const Error&) {
      // The job may have other GPUs now, which NVML opens by itself.
      if (device.ends_with("/nvidiactl")) throw;
      fd = open("/dev/null");
    }
    put_in_place_of(file, caller, fd);
    caller.system_call(purpose, SYS_close, {fd});
  }
}

}  // namespace ckpt
