#include "core/criu/live_pages.h"

#include <fcntl.h>

#include "core/criu/page_finder.h"
#include "core/criu/page_frames.h"
#include "core/os/memory_reader.h"
#include "core/os/remote_memory.h"

namespace ckpt {
namespace {

using namespace page_frames;

// The memory whose pages make one chunk.
struct Window {
  bool is_shared = false;
  std::vector<AddressRange> ranges;
};

// Those that have a page. CRIU dumps shared memory by its own offsets, and all else by address.
std::vector<Window> windows_of(pid_t pid, PageFinder pages) {
  std::vector<Window> windows;
  for (const MemoryRegion& region : memory_map_of(pid)) {
    const bool is_shared = region.permissions.ends_with('s');
    const bool is_nameless =
        region.path.starts_with("/dev/zero") ||
        (region.path.starts_with("/memfd:") && !region.path.starts_with("/memfd:ckpt-ring"));
    if (!region.permissions.starts_with('r') || (is_shared && !is_nameless) ||
        region.path.starts_with("[v")) {
      continue;
    }
    const std::uint64_t origin = is_shared ? region.begin - region.file_offset : 0;
    for (std::uint64_t at = region.begin; windows.size() < kExtentsMax;) {
      const std::optional<std::uint64_t> page = pages.first_in(at, region.end);
      if (!page) break;
      at = *page;
      const std::uint64_t start = origin + round_down(at - origin, kPageWindowBytes);
      const bool goes_on = !is_shared && !windows.empty() && !windows.back().is_shared &&
                           windows.back().ranges[0].begin >= start;
      if (!goes_on) windows.push_back({is_shared, {}});
      const std::uint64_t end = std::min(start + kPageWindowBytes, region.end);
      windows.back().ranges.push_back({std::exchange(at, end), end});
    }
  }
  return windows;
}

// Empty if the process has changed its mappings meanwhile.
Bytes read_window(pid_t pid, int pagemap, const MemoryReader& memory, const Window& window) {
  const MutableBytes chunk = scratch_chunk();
  std::size_t filled = 0;
  const auto is_dumped = [&](std::uint64_t entry) {
    return (entry & (kPresent | kSwapped)) != 0 && (window.is_shared || (entry & kOfFile) == 0);
  };
  for (const auto [begin, end] : window.ranges) {
    Entries all{};
    const std::span entries = std::span(all).first((end - begin) / kPageBytes);
    if (!read_entries(pagemap, begin, entries)) return {};
    const bool may_be_forked =
        !window.is_shared && std::ranges::any_of(entries, [&](std::uint64_t entry) {
          return is_dumped(entry) && (entry & kExclusive) == 0;
        });
    for (std::size_t first = 0, last = 0; first < entries.size(); first = ++last) {
      while (last < entries.size() && is_dumped(entries[last])) ++last;
      const MutableBytes run = chunk.subspan(filled, (last - first) * kPageBytes);
      const std::uint64_t address = begin + first * kPageBytes;
      if (!run.empty() &&
          !(may_be_forked ? memory.read(address, run) : try_read_remote(pid, address, run)))
        return {};
      for (std::size_t i = first; i < last; ++i) {
        const Bytes page = run.subspan((i - first) * kPageBytes, kPageBytes);
        // Memory that has only been read is the kernel's page of zeros, which CRIU leaves out.
        if (!window.is_shared && (entries[i] & kExclusive) == 0 && is_zero(page)) continue;
        if (page.data() != &chunk[filled]) std::memmove(&chunk[filled], page.data(), kPageBytes);
        filled += kPageBytes;
      }
    }
  }
  return chunk.first(filled);
}

}  // namespace

void store_pages_ahead(Pipeline& pipeline, pid_t pid, ChunkStore& store,
                       const std::function<bool()>& is_enough) {
  const UniqueFd pagemap = try_open(proc_path(pid, "pagemap"), O_RDONLY);
  if (!pagemap) return;
  const MemoryReader memory(pid);
  const std::vector<Window> windows = windows_of(pid, {pagemap.get(), pipeline.cancellation()});
  pipeline.for_each(windows.size(), [&](std::size_t i) {
    if (is_enough()) return;
    if (const Bytes pages = read_window(pid, pagemap.get(), memory, windows[i]); !pages.empty())
      store.store_ahead(pages);
    store.throw_if_failed();
  });
}

}  // namespace ckpt
