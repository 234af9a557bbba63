#include "core/agent/import_patch.h"

#include <link.h>
#include <sys/mman.h>

#include <cerrno>
#include <cstring>

#include "core/base/bytes.h"

namespace ckpt::agent {
namespace {

constexpr std::uintptr_t kPage = 4 * kKiB;

template <typename T>
T* at_address(std::uintptr_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr): ELF speaks in numbers
}

struct Library {
  explicit Library(const dl_phdr_info& info) : base(info.dlpi_addr) {
    for (const Elf64_Phdr& segment : std::span(info.dlpi_phdr, info.dlpi_phnum)) {
      const std::uintptr_t start = base + segment.p_vaddr;
      if (segment.p_type == PT_DYNAMIC) dynamic = at_address<const Elf64_Dyn>(start);
      if (segment.p_type == PT_GNU_RELRO) {
        relro_begin = round_down(start, kPage);
        relro_end = round_down(start + segment.p_memsz, kPage);
      }
    }
  }

  std::uintptr_t value_of(Elf64_Sxword tag) const {
    for (const Elf64_Dyn* entry = dynamic; entry != nullptr && entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag == tag) return entry->d_un.d_val;
    }
    return 0;
  }

  std::span<const Elf64_Rela> relocations(Elf64_Sxword table, Elf64_Sxword size) const {
    return {at_address<const Elf64_Rela>(value_of(table)), value_of(size) / sizeof(Elf64_Rela)};
  }

  std::uintptr_t base;
  const Elf64_Dyn* dynamic = nullptr;
  std::uintptr_t relro_begin = 0;
  std::uintptr_t relro_end = 0;
};

}  // namespace

struct ImportPatch::Search {
  ImportPatch& patch;
  const char* library;
  std::span<const Hook> hooks;

  static int visit(dl_phdr_info* info, std::size_t /*size*/, void* self) {
    const auto& search = *static_cast<Search*>(self);
    const char* slash = std::strrchr(info->dlpi_name, '/');
    const char* name = slash != nullptr ? slash + 1 : info->dlpi_name;
    if (std::strncmp(name, search.library, std::strlen(search.library)) != 0) return 0;
    const Library library(*info);
    search.collect(library, library.relocations(DT_JMPREL, DT_PLTRELSZ));
    search.collect(library, library.relocations(DT_RELA, DT_RELASZ));
    return 1;
  }

  void collect(const Library& in, std::span<const Elf64_Rela> relocations) const {
    const auto* symbols = at_address<const Elf64_Sym>(in.value_of(DT_SYMTAB));
    const auto* names = at_address<const char>(in.value_of(DT_STRTAB));
    for (const Elf64_Rela& relocation : relocations) {
      const auto type = ELF64_R_TYPE(relocation.r_info);
      if (type != R_X86_64_JUMP_SLOT && type != R_X86_64_GLOB_DAT) continue;
      const char* symbol = names + symbols[ELF64_R_SYM(relocation.r_info)].st_name;
      for (const Hook& hook : hooks) {
        if (std::strcmp(symbol, hook.symbol) != 0 || patch.count_ == patch.slots_.size()) continue;
        const std::uintptr_t address = in.base + relocation.r_offset;
        void** slot = at_address<void*>(address);
        patch.slots_[patch.count_++] = {slot, *slot, hook.function,
                                        address >= in.relro_begin && address < in.relro_end};
      }
    }
  }
};

bool ImportPatch::write(const Slot& slot, void* value) {
  if (*slot.address == value) return true;
  void* page = at_address<void>(round_down(reinterpret_cast<std::uintptr_t>(slot.address), kPage));
  if (slot.read_only && ::mprotect(page, kPage, PROT_READ | PROT_WRITE) != 0) return false;
  __atomic_store_n(slot.address, value, __ATOMIC_RELEASE);
  if (slot.read_only) ::mprotect(page, kPage, PROT_READ);
  return true;
}

int ImportPatch::apply(const char* library, std::span<const Hook> hooks) {
  Search search{*this, library, hooks};
  if (count_ == 0) ::dl_iterate_phdr(Search::visit, &search);
  if (count_ == 0) return ENOENT;
  for (const Slot& slot : std::span(slots_).first(count_)) {
    if (write(slot, slot.hook)) continue;
    const int error_number = errno;
    undo();
    return error_number;
  }
  return 0;
}

void ImportPatch::undo() {
  for (const Slot& slot : std::span(slots_).first(count_)) write(slot, slot.original);
  count_ = 0;
}

}  // namespace ckpt::agent
