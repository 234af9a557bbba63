#pragma once

#include <sys/types.h>

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/base/bytes.h"

// CRIU refills a job's memory from one thread, which would take most of a restore. So ckpt hides
// the plain writable pages from it, and writes those itself, in parallel.
namespace ckpt {

/// A part of a file.
struct PageRun {
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
  pid_t pid = 0;  ///< With `address`, where it belongs; unset for the runs that CRIU restores.
  std::uint64_t address = 0;

  bool operator==(const PageRun&) const = default;
};

/// Who restores what of one pages file. Both lists ascend by offset.
struct PagesPlan {
  std::vector<PageRun> by_criu;
  std::vector<PageRun> by_ckpt;
};

struct MemoryPlan {
  /// The pages files that ckpt takes part in.
  std::map<std::string, PagesPlan> pages_files;
  /// By path, the parts of mapped files that restoring will read: their headers, and the pages
  /// that the job had changed in its memory, which the kernel reads before it lets them be written.
  std::map<std::string, std::vector<PageRun>> file_pages;
};

using CriuFiles = std::map<std::string, std::vector<std::byte>>;

/// Whether plan_memory needs this file.
bool describes_pages(const std::string& name);

/// Drops from the pagemaps in `files` what ckpt is to restore. Whatever it does not fully
/// understand, it leaves to CRIU.
MemoryPlan plan_memory(CriuFiles& files);

inline constexpr std::uint64_t kPageWindowBytes = kMiB;

/// Where to cut a pages file so that each chunk has the pages of one aligned window of addresses.
/// Its chunks then stay the same when pages come and go elsewhere.
struct PageCuts {
  std::string pages_file;
  std::vector<std::uint64_t> offsets;  ///< Ascending.
};

/// Nothing for a pagemap that is not understood.
std::optional<PageCuts> cuts_by_address(Bytes pagemap);

/// Calls `visit` with the part of each run that lies within [offset, offset + bytes).
template <typename Visit>
void for_each_overlap(const std::vector<PageRun>& runs, std::uint64_t offset, std::uint64_t bytes,
                      Visit visit) {
  auto run = std::partition_point(runs.begin(), runs.end(),
                                  [&](const PageRun& r) { return r.offset + r.bytes <= offset; });
  for (; run != runs.end() && run->offset < offset + bytes; ++run) {
    const std::uint64_t begin = std::max(run->offset, offset);
    const std::uint64_t end = std::min(run->offset + run->bytes, offset + bytes);
    visit(PageRun{begin, end - begin, run->pid, run->address + (begin - run->offset)});
  }
}

}  // namespace ckpt
