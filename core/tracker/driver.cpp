#include "core/tracker/driver.h"

#include <dlfcn.h>

#include <atomic>

namespace ckpt::tracker {

// Threads may race to each of these, and then find the same.

Dlsym real_dlsym() {
  static constinit std::atomic<void*> found = nullptr;
  if (found == nullptr) found = ::dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
  return reinterpret_cast<Dlsym>(found.load());
}

void* driver_symbol(const char* name) {
  static constinit std::atomic<void*> library = nullptr;
  if (library == nullptr) library = ::dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  return library != nullptr ? real_dlsym()(library, name) : nullptr;
}

const Driver& driver() {
  static constinit std::atomic<const Driver*> table = nullptr;
  if (table == nullptr) table = new Driver;
  return *table;
}

}  // namespace ckpt::tracker
