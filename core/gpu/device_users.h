#pragma once

#include <optional>
#include <vector>

#include "core/gpu/cuda_process.h"
#include "core/gpu/gpu_host.h"

// Which of a job's processes use the GPU, and which only have its device files open.
namespace ckpt {

/// The process and its state, if it runs CUDA itself. `known` are the job's CUDA processes so far,
/// which include its ancestors. `inventory` is taken only if needed.
std::optional<std::pair<CudaProcess, GpuState>> as_cuda_process(
    GpuHost& host, ProcessId id, const std::vector<CudaProcess>& known,
    const std::shared_future<Inventory>& inventory, const Cancellation& cancellation);

/// The GPU's device files that the process has open.
std::vector<OpenFile> open_devices_of(pid_t pid);

/// One of the GPU's device files that the process has open or mapped.
std::optional<std::string> gpu_device_held_by(pid_t pid);

/// Whether a process that is not among `cuda` was forked from one that is, after CUDA had started
/// there. Such a copy can never use the GPU.
bool is_forked_worker(pid_t pid, const std::vector<CudaProcess>& cuda, const Inventory& inventory);

/// Puts /dev/null and empty memory in place of the GPU's devices in a forked worker, since CRIU
/// cannot dump them. Does nothing if the process has ended.
void drop_gpu_devices(ProcessId id);

/// A CUDA process that was forked with NVML open, as vLLM's workers are, keeps NVML's descriptors
/// through the driver's checkpoint, which CRIU cannot dump. They have no state by then, but the
/// driver's Restore uses them again. So this puts in the place of each a memfd that names its
/// device.
void shelve_nvml_devices(const CudaProcess& process);
/// Opens those devices again. It must come before the driver's Restore.
void reopen_nvml_devices(const CudaProcess& process);

}  // namespace ckpt
