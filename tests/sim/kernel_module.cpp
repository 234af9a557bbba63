// Preloaded into ckpt, this answers what it asks NVIDIA's kernel module about imported memory.
// Preloaded into a job behind the tracker, it keeps the job's preemption mode.

#include <sys/ioctl.h>
#include <sys/syscall.h>

#include <cstdarg>
#include <cstring>

#include "tests/sim/sim_gpu.h"

namespace {

struct Request {
  std::uint32_t client, parent, object, kind;
  std::uint32_t* parameters;
  std::uint32_t parameter_bytes, status;
};

constexpr std::uint32_t kDeviceClass = 0x80;
constexpr std::uint32_t kListDevices = 0x204;  // a command has the place of `object`
constexpr std::size_t kWordsPerProcess = 18;

constexpr std::uint32_t kSetPreemptionMode = 0x20801210;
constexpr std::uint32_t kGetSwitchModes = 0x20801235;
constexpr std::uint32_t kReportMemory = 0x2080018e;

std::string mode_control() { return "preemption-mode-" + sim::identity_of("self"); }

void allocate(Request& request) {
  if (request.object == 0) request.object = request.parent + 1;
  request.status = request.kind == kDeviceClass && request.parameters[0] != 0 ? 1 : 0;
}

void report_memory(Request& request) {
  request.status = request.parameter_bytes == 14408 ? 0 : 1;
  for (std::size_t i = 0; i < request.parameters[0]; ++i) {
    std::uint32_t* process = request.parameters + 2 + i * kWordsPerProcess;
    const std::uint64_t imported = sim::number(sim::imports_of(std::to_string(process[0])));
    std::memcpy(process + 8, &imported, sizeof imported);
  }
}

}  // namespace

extern "C" int ioctl(int fd, unsigned long request, ...) noexcept {
  std::va_list rest;
  va_start(rest, request);
  void* argument = va_arg(rest, void*);
  va_end(rest);
  if (_IOC_TYPE(request) != 'F')
    return static_cast<int>(::syscall(SYS_ioctl, fd, request, argument));
  auto& asked = *static_cast<Request*>(argument);
  if (_IOC_NR(request) == 0x2b) {
    allocate(asked);
  } else if (asked.object == kListDevices) {
    asked.parameters[0] = 1;
  } else if (asked.object == kSetPreemptionMode) {
    if (!sim::has("mode-ignored"))
      std::ofstream(sim::directory() / mode_control()) << asked.parameters[3] << '\n';
  } else if (asked.object == kGetSwitchModes) {
    asked.parameters[4] = static_cast<std::uint32_t>(sim::number(mode_control()));
  } else if (asked.object == kReportMemory) {
    report_memory(asked);
  }
  return 0;
}
