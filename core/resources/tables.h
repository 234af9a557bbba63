#pragma once

#include "core/base/ranges.h"
#include "core/os/procfs.h"

namespace ckpt {

/// What one process had open.
struct DescriptorTable {
  pid_t pid = 0;
  std::vector<OpenFile> files;
};

/// A table for each process of a tree, in the tree's order.
using DescriptorTables = std::vector<DescriptorTable>;

/// What each process had mapped.
using MemoryMaps = std::map<pid_t, std::vector<MemoryRegion>>;

inline MemoryMaps read_memory_maps(const std::vector<pid_t>& tree) {
  MemoryMaps maps;
  for (const pid_t pid : tree) maps[pid] = memory_map_of(pid);
  return maps;
}

inline DescriptorTables read_descriptor_tables(const std::vector<pid_t>& tree) {
  return transformed(tree, [](pid_t pid) { return DescriptorTable{pid, open_files_of(pid)}; });
}

/// The descriptors of all the processes, in the same order. They point into `tables`.
inline auto all_files(const DescriptorTables& tables) {
  std::vector<std::reference_wrapper<const OpenFile>> all;
  for (const DescriptorTable& table : tables)
    all.insert(all.end(), table.files.begin(), table.files.end());
  return all;
}

}  // namespace ckpt
