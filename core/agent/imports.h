#pragma once

#include <link.h>
#include <sys/mman.h>

#include <algorithm>
#include <span>

#include "core/base/bytes.h"

namespace ckpt::agent {

template <typename T>
T* at_address(std::uintptr_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr): ELF speaks in numbers
}

/// The value of an entry in a loaded object's dynamic section, or 0.
inline std::uintptr_t dynamic_value(const Elf64_Dyn* entry, Elf64_Sxword tag) {
  for (; entry != nullptr && entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == tag) return entry->d_un.d_val;
  }
  return 0;
}

/// Where a loaded object keeps the address of a function that it calls: a slot of its GOT.
struct Import {
  const char* symbol = nullptr;
  void** slot = nullptr;
  bool is_read_only = false;

  /// False, with errno set, if the slot cannot be made writable.
  bool point_at(void* function) const {
    constexpr std::uintptr_t kPage = 4 * kKiB;
    if (*slot == function) return true;
    void* page = at_address<void>(round_down(reinterpret_cast<std::uintptr_t>(slot), kPage));
    if (is_read_only && ::mprotect(page, kPage, PROT_READ | PROT_WRITE) != 0) return false;
    __atomic_store_n(slot, function, __ATOMIC_RELEASE);
    if (is_read_only) ::mprotect(page, kPage, PROT_READ);
    return true;
  }
};

/// Calls `visit` with each Import of the object. It allocates nothing.
template <typename Visit>
void for_each_import(const dl_phdr_info& object, Visit visit) {
  constexpr std::uintptr_t kPage = 4 * kKiB;
  const Elf64_Dyn* dynamic = nullptr;
  std::uintptr_t relro_begin = 0;
  std::uintptr_t relro_end = 0;
  for (const Elf64_Phdr& segment : std::span(object.dlpi_phdr, object.dlpi_phnum)) {
    const std::uintptr_t start = object.dlpi_addr + segment.p_vaddr;
    if (segment.p_type == PT_DYNAMIC) dynamic = at_address<const Elf64_Dyn>(start);
    if (segment.p_type == PT_GNU_RELRO) {
      relro_begin = round_down(start, kPage);
      relro_end = round_down(start + segment.p_memsz, kPage);
    }
  }
  const auto table = [&](Elf64_Sxword start, Elf64_Sxword size) {
    return std::span(at_address<const Elf64_Rela>(dynamic_value(dynamic, start)),
                     dynamic_value(dynamic, size) / sizeof(Elf64_Rela));
  };
  const auto* symbols = at_address<const Elf64_Sym>(dynamic_value(dynamic, DT_SYMTAB));
  const auto* names = at_address<const char>(dynamic_value(dynamic, DT_STRTAB));
  // Most relocations name no symbol, and the linker puts those first.
  const auto data = table(DT_RELA, DT_RELASZ);
  const std::size_t unnamed = std::min(data.size(), dynamic_value(dynamic, DT_RELACOUNT));
  for (const auto relocations : {table(DT_JMPREL, DT_PLTRELSZ), data.subspan(unnamed)}) {
    for (const Elf64_Rela& relocation : relocations) {
      const auto type = ELF64_R_TYPE(relocation.r_info);
      if (type != R_X86_64_JUMP_SLOT && type != R_X86_64_GLOB_DAT) continue;
      const std::uintptr_t address = object.dlpi_addr + relocation.r_offset;
      visit(Import{names + symbols[ELF64_R_SYM(relocation.r_info)].st_name,
                   at_address<void*>(address), address >= relro_begin && address < relro_end});
    }
  }
}

}  // namespace ckpt::agent
