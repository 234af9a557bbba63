#include "core/tracker/driver.h"

#include <dlfcn.h>
#include <gnu/libc-version.h>

#include <atomic>

#include "core/agent/imports.h"

namespace ckpt::tracker {

// The tracker stands in for every call that could tell, so this reads glibc's table of symbols,
// which ends where their names begin.
void* libc_symbol(std::string_view name) {
  Dl_info info{};
  link_map* libc = nullptr;
  ::dladdr1(::gnu_get_libc_version(), &info, reinterpret_cast<void**>(&libc), RTLD_DL_LINKMAP);
  const std::uintptr_t symbols = agent::dynamic_value(libc->l_ld, DT_SYMTAB);
  const std::uintptr_t names = agent::dynamic_value(libc->l_ld, DT_STRTAB);
  for (const Elf64_Sym& symbol : std::span(agent::at_address<const Elf64_Sym>(symbols),
                                           (names - symbols) / sizeof(Elf64_Sym))) {
    if (symbol.st_shndx != SHN_UNDEF &&
        agent::at_address<const char>(names + symbol.st_name) == name)
      return agent::at_address<void>(libc->l_addr + symbol.st_value);
  }
  return nullptr;
}

// Threads may race to each of these, and then find the same.

Dlsym real_dlsym() {
  static constinit std::atomic<void*> found = nullptr;
  if (found == nullptr) found = libc_symbol("dlsym");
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
