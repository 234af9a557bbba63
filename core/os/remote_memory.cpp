#include "core/os/remote_memory.h"

#include <elf.h>
#include <fmt/core.h>
#include <sys/uio.h>

#include <cerrno>

#include "core/base/error.h"

namespace ckpt {
namespace {

// Far above any real library's; they bound the walks through a hostile one.
constexpr std::size_t kDynamicEntriesMax = 512;
constexpr std::size_t kChainLengthMax = 4096;

// 0, or why not all of the bytes were moved.
int transfer(auto call, pid_t pid, std::uint64_t address, Bytes local) {
  const iovec ours{const_cast<std::byte*>(local.data()), local.size()};
  const iovec theirs{std::bit_cast<void*>(address), local.size()};
  const ssize_t count = call(pid, &ours, 1, &theirs, 1, 0);
  return count < 0 ? errno : count == std::ssize(local) ? 0 : EFAULT;
}

struct SymbolTables {
  std::uint64_t symbols = 0;
  std::uint64_t names = 0;
  std::uint64_t hash = 0;
};

SymbolTables find_tables(pid_t pid, std::uint64_t base) {
  const auto header = read_remote<Elf64_Ehdr>(pid, base);
  SymbolTables tables;
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0) return tables;
  for (std::size_t i = 0; i < header.e_phnum; ++i) {
    const auto segment =
        read_remote<Elf64_Phdr>(pid, base + header.e_phoff + i * sizeof(Elf64_Phdr));
    for (std::size_t k = 0; segment.p_type == PT_DYNAMIC && k < kDynamicEntriesMax; ++k) {
      const auto entry =
          read_remote<Elf64_Dyn>(pid, base + segment.p_vaddr + k * sizeof(Elf64_Dyn));
      if (entry.d_tag == DT_NULL) break;
      // The loader makes these absolute, so a file that is merely mapped has none.
      if (entry.d_un.d_ptr < base) continue;
      if (entry.d_tag == DT_SYMTAB) tables.symbols = entry.d_un.d_ptr;
      if (entry.d_tag == DT_STRTAB) tables.names = entry.d_un.d_ptr;
      if (entry.d_tag == DT_GNU_HASH) tables.hash = entry.d_un.d_ptr;
    }
  }
  return tables;
}

}  // namespace

void read_remote(pid_t pid, std::uint64_t address, MutableBytes into) {
  if (const int error_number = transfer(::process_vm_readv, pid, address, into))
    throw os_error(fmt::format("read the memory of process {}", pid), error_number);
}

bool try_read_remote(pid_t pid, std::uint64_t address, MutableBytes into) {
  return transfer(::process_vm_readv, pid, address, into) == 0;
}

void write_remote(pid_t pid, std::uint64_t address, Bytes bytes) {
  if (const int error_number = transfer(::process_vm_writev, pid, address, bytes))
    throw os_error(fmt::format("write the memory of process {}", pid), error_number);
}

std::vector<MemoryRegion> libraries_named(const std::vector<MemoryRegion>& map,
                                          std::string_view prefix) {
  std::vector<MemoryRegion> libraries;
  for (const MemoryRegion& region : map) {
    const std::string_view name = std::string_view(region.path).substr(region.path.rfind('/') + 1);
    if (region.file_offset == 0 && region.permissions[0] == 'r' && name.starts_with(prefix)) {
      libraries.push_back(region);
    }
  }
  return libraries;
}

std::optional<std::uint64_t> find_symbol(pid_t pid, std::uint64_t base, std::string_view name) {
  const SymbolTables tables = find_tables(pid, base);
  if (tables.hash == 0) return std::nullopt;
  struct HashHeader {
    std::uint32_t buckets, first_symbol, bloom_words, bloom_shift;
  };
  const auto table = read_remote<HashHeader>(pid, tables.hash);
  if (table.buckets == 0) return std::nullopt;
  const std::uint64_t buckets = tables.hash + sizeof table + std::uint64_t{8} * table.bloom_words;
  const std::uint64_t chains = buckets + std::uint64_t{4} * table.buckets;

  std::uint32_t hash = 5381;
  for (const char c : name) hash = hash * 33 + static_cast<unsigned char>(c);
  const std::uint64_t first =
      read_remote<std::uint32_t>(pid, buckets + std::uint64_t{4} * (hash % table.buckets));
  for (std::uint64_t i = first; i >= table.first_symbol && i < first + kChainLengthMax; ++i) {
    const auto link = read_remote<std::uint32_t>(pid, chains + 4 * (i - table.first_symbol));
    if ((link | 1U) == (hash | 1U)) {
      const auto symbol = read_remote<Elf64_Sym>(pid, tables.symbols + i * sizeof(Elf64_Sym));
      std::string found(name.size() + 1, '?');
      read_remote(pid, tables.names + symbol.st_name, std::as_writable_bytes(std::span(found)));
      if (found.starts_with(name) && found.back() == '\0') return base + symbol.st_value;
    }
    if ((link & 1U) != 0) break;
  }
  return std::nullopt;
}

}  // namespace ckpt
