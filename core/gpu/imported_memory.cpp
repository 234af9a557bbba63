#include "core/gpu/imported_memory.h"

#include <fcntl.h>

#include <array>
#include <bitset>
#include <optional>

#include "core/base/file.h"
#include "core/base/log.h"
#include "core/gpu/kernel_module.h"

namespace ckpt {

namespace {

using namespace kernel_module;

struct Devices {  // NV0000_CTRL_GPU_GET_DEVICE_IDS_PARAMS
  static constexpr std::uint32_t kCommand = 0x204;

  std::uint32_t present = 0;  // a bit for each
};

struct DeviceChoice {  // NV0080_ALLOC_PARAMETERS
  std::uint32_t number = 0;
  std::array<std::uint32_t, 13> defaults{};
};

struct MemoryUse {  // NV2080_CTRL_GPU_PID_INFO
  std::uint32_t pid = 0;
  std::uint32_t topic = 0;  // 0 is video memory
  std::uint32_t status = 0;
  std::uint64_t private_bytes = 0;
  std::uint64_t exported_bytes = 0;
  std::uint64_t imported_bytes = 0;
  std::array<std::uint64_t, 4> other{};
};

struct MemoryUses {  // NV2080_CTRL_GPU_GET_PID_INFO_PARAMS
  static constexpr std::uint32_t kCommand = 0x2080018e;

  std::uint32_t count = 0;
  std::array<MemoryUse, 200> of{};
};
static_assert(sizeof(DeviceChoice) == 56 && sizeof(MemoryUse) == 72);

// Closing the device frees all that was allocated through it.
class ModuleClient {
 public:
  ModuleClient() : control_(::open("/dev/nvidiactl", O_RDWR | O_CLOEXEC)) {
    client_ = allocate({}).value_or(0);
  }

  // The module complains in the kernel's log of any other that is opened.
  std::bitset<32> gpus() const {
    Devices devices;
    control(control_.get(), client_, client_, devices);
    return devices.present;
  }

  std::optional<Handle> open_gpu(std::uint32_t number) const {
    DeviceChoice choice{number};
    const auto device = allocate({client_, client_, 0, Class::kDevice, &choice, sizeof choice});
    std::uint32_t first = 0;
    return device ? allocate({client_, *device, 0, Class::kSubdevice, &first, sizeof first})
                  : std::nullopt;
  }

  bool ask(Handle gpu, MemoryUses& uses) const {
    return control(control_.get(), client_, gpu, uses);
  }

 private:
  std::optional<Handle> allocate(Allocation request) const {
    const bool done = ::ioctl(control_.get(), kAllocate, &request) == 0;
    return done && request.status == 0 ? std::optional(request.object) : std::nullopt;
  }

  UniqueFd control_;
  Handle client_ = 0;
};

}  // namespace

std::map<pid_t, std::uint64_t> imported_gpu_bytes(const std::vector<pid_t>& pids) {
  const ModuleClient module;
  std::map<pid_t, std::uint64_t> imported;
  bool has_answered = false;
  const std::bitset<32> gpus = module.gpus();
  for (std::uint32_t number = 0; number < gpus.size(); ++number) {
    const std::optional<Handle> gpu = gpus[number] ? module.open_gpu(number) : std::nullopt;
    for (std::size_t next = 0; gpu && next < pids.size();) {
      MemoryUses uses;
      while (uses.count < uses.of.size() && next < pids.size()) {
        uses.of[uses.count++].pid = static_cast<std::uint32_t>(pids[next++]);
      }
      if (!module.ask(*gpu, uses)) break;
      has_answered = true;
      for (const MemoryUse& use : uses.of) {
        if (use.imported_bytes > 0) imported[static_cast<pid_t>(use.pid)] += use.imported_bytes;
      }
    }
  }
  if (!has_answered) log::detail("the kernel module does not say which GPU memory is shared");
  return imported;
}

}  // namespace ckpt
