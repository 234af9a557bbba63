// The simulated driver's managed memory. As in NVIDIA's kernel module, it is a shared mapping that
// a child does not inherit, and freeing it leaves a hole. It keeps no advice.

#include <sys/mman.h>

#include "tests/sim/calls.h"

namespace sim {
namespace {

int accept_if_managed(Address address) {
  return in_context(
      [&](const Device& gpu) { return gpu.is_managed(address) ? kOk : kInvalidValue; });
}

}  // namespace

extern "C" {

int cuMemAllocManaged(Address* address, std::size_t bytes, unsigned flags) {
  return in_context([&](Device& gpu) {
    if (address == nullptr || bytes == 0 || flags < 1 || flags > 2) return kInvalidValue;
    if (breaks_captures(gpu, false)) return kForbiddenInCapture;
    void* memory = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                          MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return kOutOfMemory;
    ::madvise(memory, bytes, MADV_DONTFORK);
    gpu.managed[*address = std::bit_cast<Address>(memory)] = bytes;
    return kOk;
  });
}

// The arguments that are left out here make no difference.
int cuMemAdvise(Address address) { return accept_if_managed(address); }
int cuMemAdvise_v2(Address address) { return accept_if_managed(address); }
int cuMemPrefetchAsync(Address address) { return accept_if_managed(address); }
int cuMemPrefetchAsync_v2(Address address) { return accept_if_managed(address); }
int cuMemPrefetchBatchAsync(const Address* addresses) { return accept_if_managed(*addresses); }
int cuMemDiscardBatchAsync(const Address* addresses) { return accept_if_managed(*addresses); }
int cuStreamAttachMemAsync(void* /*stream*/, Address address) { return accept_if_managed(address); }
int cuMemRangeGetAttribute() { return kNotSupported; }
int cuMemRangeGetAttributes() { return kNotSupported; }
}

}  // namespace sim
