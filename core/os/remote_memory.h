#pragma once

#include <optional>
#include <string_view>

#include "core/os/procfs.h"

// Another process's memory. The process may lie, so what is read here is only ever used to find
// other addresses in that same process.
namespace ckpt {

void read_remote(pid_t pid, std::uint64_t address, MutableBytes into);
/// As read_remote, but returns false where that throws.
bool try_read_remote(pid_t pid, std::uint64_t address, MutableBytes into);
void write_remote(pid_t pid, std::uint64_t address, Bytes bytes);

template <typename T>
T read_remote(pid_t pid, std::uint64_t address) {
  T value{};
  read_remote(pid, address, std::as_writable_bytes(std::span(&value, 1)));
  return value;
}

/// The start of each loaded library in `map` whose file name starts with `prefix`.
std::vector<MemoryRegion> libraries_named(const std::vector<MemoryRegion>& map,
                                          std::string_view prefix);

/// The address of `name`, which the glibc-loaded library at `base` defines.
std::optional<std::uint64_t> find_symbol(pid_t pid, std::uint64_t base, std::string_view name);

}  // namespace ckpt
