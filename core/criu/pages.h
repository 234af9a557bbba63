#pragma once

#include <sys/types.h>

#include <algorithm>
#include <bitset>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/format/extent.h"
#include "core/format/manifest.h"

// CRIU refills a job's memory from one thread, which would take most of a restore. So ckpt hides
// the plain writable pages from it, and writes those itself, in parallel. Pages that forked
// processes may share stay with CRIU, since only its forks can share them again.
namespace ckpt {

inline constexpr std::uint64_t kPageBytes = 4 * kKiB;

/// A part of a file.
struct PageRun {
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
  pid_t pid = 0;  ///< With `address`, where it belongs; 0 for shared memory that CRIU restores.
  std::uint64_t address = 0;
  std::uint64_t file = 0;  ///< The number of its pages file.
  /// The process has other pages there, which it shares. Those that are equal can stay.
  bool replaces = false;

  bool operator==(const PageRun&) const = default;
};

/// Who restores what of one pages file.
struct PagesPlan {
  /// What CRIU gets in the file's place. A parent also gets pages from its children's files.
  std::vector<PageRun> by_criu;
  std::vector<PageRun> by_ckpt;  ///< Ascending by offset.
};

/// munmap, madvise or mprotect.
struct MemoryCall {
  long number = 0;
  std::uint64_t address = 0;
  std::uint64_t bytes = 0;
  std::uint64_t argument = 0;
};

struct MemoryPlan {
  std::map<std::string, PagesPlan> pages_files;
  /// By path, the parts of mapped files that restoring will read: their headers, and the pages
  /// that the job had changed in its memory, which the kernel reads before it lets them be written.
  std::map<std::string, std::vector<PageRun>> file_pages;
  /// What each process must do once CRIU has built it, to be rid of what it held for its children.
  std::map<pid_t, std::vector<MemoryCall>> calls;
  /// Each process's areas that have MADV_WIPEONFORK.
  std::map<pid_t, std::vector<AddressRange>> wiped_on_fork;
  /// The most RAM that the processes' private pages will take together.
  std::uint64_t private_bytes = 0;
};

using CriuFiles = std::map<std::string, std::vector<std::byte>>;

std::string pages_file(std::uint64_t number);

/// Whether plan_memory needs this file.
bool describes_pages(const std::string& name);

/// The pieces of a pages file, or none if they are unknown. Pages at the same place in equal
/// chunks are known to be equal.
using PiecesOfFile = std::function<std::vector<Piece>(const std::string& name)>;

/// Rewrites the pagemaps and the areas in `files` for the plan. If it does not fully understand
/// them, it leaves them as they are, and all to CRIU.
MemoryPlan plan_memory(CriuFiles& files, const PiecesOfFile& pieces_of = nullptr);

inline constexpr std::uint64_t kPageWindowBytes = kMiB;
using PageSet = std::bitset<kPageWindowBytes / kPageBytes>;

/// The pages that a pages file has of one aligned window of addresses.
struct PageWindow {
  std::uint64_t offset = 0;  ///< Of the first, in the file.
  std::uint64_t address = 0;
  PageSet pages;
};

/// Where to cut a pages file so that each chunk has the pages of one window. Its chunks then stay
/// the same when pages come and go elsewhere.
struct PageCuts {
  std::string pages_file;
  std::vector<PageWindow> windows;  ///< Ascending.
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
    PageRun part = *run;
    part.offset = std::max(run->offset, offset);
    part.bytes = std::min(run->offset + run->bytes, offset + bytes) - part.offset;
    part.address += part.offset - run->offset;
    visit(part);
  }
}

}  // namespace ckpt
