#include "core/tracker/sharing/shared_file.h"

#include <sys/mman.h>

#include <bit>

#include "core/tracker/memory/owned.h"

namespace ckpt::tracker {

Descriptor make_shared_file(const char* name, std::uint64_t bytes) {
  Descriptor file(::memfd_create(name, MFD_CLOEXEC));
  if (::ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) file.close();
  return file;
}

Failure pin_in_place(Address address, std::uint64_t bytes) {
  void* memory = std::bit_cast<void*>(address);
  const RelaxedCapture relaxed;
  Address on_gpu = 0;
  if (driver().pinned_address(&on_gpu, memory, 0)) {
    CKPT_TRY(driver().pin(memory, bytes, kForEveryGpu));
    CKPT_TRY(driver().pinned_address(&on_gpu, memory, 0));
  }
  return {on_gpu == address ? 0 : kNotSupported};
}

}  // namespace ckpt::tracker
