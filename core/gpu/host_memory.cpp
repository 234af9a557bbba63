#include "core/gpu/host_memory.h"

#include <fmt/core.h>

#include <array>

#include "core/base/log.h"
#include "core/base/units.h"
#include "core/gpu/kernel_module.h"
#include "core/os/procfs.h"
#include "core/os/remote_call.h"

namespace ckpt {
namespace {

constexpr std::uint64_t kGranularity = 2 * kMiB;
constexpr std::uint64_t kMemoryTypeAttribute = 2;
constexpr std::uint64_t kPoolAttribute = 17;
constexpr std::array<std::int32_t, 2> kFirstHostNode = {3, 0};
constexpr std::uint64_t kOwnBytesPerContext = 4 * kMiB;

bool is_drivers(const MemoryRegion& region) {
  return region.path.find("/dev/nvidiactl") != std::string::npos;
}

bool may_be_fatal(const MemoryRegion& region) {
  return is_drivers(region) && region.begin >= kernel_module::kDriversOwnEnd &&
         region.begin % kGranularity == 0 && region.end % kGranularity == 0;
}

struct Amounts {
  std::uint64_t created_bytes = 0;
  std::uint64_t pooled_bytes = 0;
};

Amounts ask_the_driver(pid_t pid, pid_t driver_thread) {
  Amounts found;
  try {
    std::vector<MemoryRegion> regions = memory_map_of(pid);
    const std::vector<MemoryRegion> drivers = libraries_named(regions, "libcuda.so");
    std::erase_if(regions, [](const MemoryRegion& region) { return !may_be_fatal(region); });
    if (regions.empty() || drivers.empty()) return found;
    const auto get_attribute = find_symbol(pid, drivers[0].begin, "cuPointerGetAttribute");
    const auto get_access = find_symbol(pid, drivers[0].begin, "cuMemGetAccess");
    if (!get_attribute || !get_access) return found;

    Tracee thread(driver_thread);
    RemoteCaller caller(pid, thread);
    const std::uint64_t place = caller.push(bytes_of(kFirstHostNode));
    const std::uint64_t answer = caller.push(bytes_of(std::uint64_t{0}));
    const auto is_set_by = [&](std::uint64_t function, std::uint64_t what, std::uint64_t address) {
      write_remote(pid, answer, bytes_of(std::uint64_t{0}));
      caller.call(function, {answer, what, address});
      return read_remote<std::uint64_t>(pid, answer) != 0;
    };
    for (const MemoryRegion& region : regions) {
      // The driver's own memory has no attributes.
      if (!is_set_by(*get_attribute, kMemoryTypeAttribute, region.begin)) continue;
      if (is_set_by(*get_attribute, kPoolAttribute, region.begin)) {
        found.pooled_bytes += region.end - region.begin;
      } else if (is_set_by(*get_access, place, region.begin)) {
        found.created_bytes += region.end - region.begin;
      }
    }
  } catch (const Error& error) {
    log::detail(error.what());
  }
  return found;
}

}  // namespace

bool may_have_fatal_host_memory(pid_t pid) {
  std::uint64_t found = 0;
  std::uint64_t expected = 0;
  for (const MemoryRegion& region : memory_map_of(pid)) {
    if (may_be_fatal(region)) found += region.end - region.begin;
    if (is_drivers(region) && kernel_module::is_push_buffer(region.begin, region.end))
      expected += kOwnBytesPerContext;
  }
  return found > expected;
}

std::vector<Blocker> fatal_host_memory(pid_t pid, pid_t driver_thread) {
  const Amounts found = ask_the_driver(pid, driver_thread);
  std::vector<Blocker> blockers;
  const auto add = [&](std::uint64_t bytes, const char* source, const char* remedy) {
    if (bytes == 0) return;
    blockers.push_back({pid,
                        fmt::format("process {} has {} of host memory from {}, which the driver "
                                    "could not bring back",
                                    pid, format_size(bytes), source),
                        remedy, ErrorId::kUndumpable});
  };
  add(found.created_bytes, "cuMemCreate",
      "Start the job with `ckpt run --track -- COMMAND`, or with NCCL_CUMEM_HOST_ENABLE=0.");
  add(found.pooled_bytes, "a CUDA memory pool",
      "Have the job use cudaHostAlloc instead, or have --before free and trim that pool.");
  return blockers;
}

}  // namespace ckpt
