#pragma once

#include "core/os/procfs.h"

namespace ckpt {

using Inode = std::pair<dev_t, ino_t>;

inline Inode inode_of(const struct stat& status) { return {status.st_dev, status.st_ino}; }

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
  DescriptorTables tables;
  tables.reserve(tree.size());
  for (const pid_t pid : tree) tables.push_back({pid, open_files_of(pid)});
  return tables;
}

}  // namespace ckpt
