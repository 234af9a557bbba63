#include "core/criu/forked_memory.h"

#include <fcntl.h>

#include <atomic>
#include <cerrno>
#include <filesystem>

#include "core/base/error.h"
#include "core/criu/address_space.h"
#include "core/os/page_scan.h"
#include "core/os/procfs.h"

namespace ckpt {
namespace {

// Cutting within a huge page would split it.
constexpr std::uint64_t kForkedRangeAlignment = 2 * kMiB;
static_assert(kForkedRangeAlignment % kPageWindowBytes == 0);

bool can_scan_for(std::uint64_t categories) {
  page_scan::Arguments nothing{.reported = categories};
  return ::ioctl(try_open("/proc/self/pagemap", O_RDONLY).get(), page_scan::kRequest, &nothing) ==
         0;
}

// A part of one mapping, for one thread to scan.
struct ScannedPart : AddressRange {
  std::size_t area = 0;
  std::vector<page_scan::Region> found;
};

// What CRIU would ask for.
void scan_part(int pagemap, ScannedPart& part) {
  using namespace page_scan;
  static const std::uint64_t kGuards = can_scan_for(kIsGuard) ? kIsGuard : 0;
  std::array<Region, 256> regions{};
  for (std::uint64_t at = part.begin; at < part.end;) {
    Arguments scan{.begin = at,
                   .end = part.end,
                   .regions = regions.data(),
                   .regions_max = regions.size(),
                   .inverted = kIsZeroPage | kIsFile,
                   .all_of = kIsZeroPage | kIsFile,
                   .any_of = kIsPresent | kIsSwapped | kGuards,
                   .reported = kGuards};
    const int count = ::ioctl(pagemap, kRequest, &scan);
    if (count < 0) throw os_error("list the job's pages", errno);
    part.found.insert(part.found.end(), regions.begin(), regions.begin() + count);
    // Some kernels report too early an end.
    at = count > 0 ? std::max(scan.reached, part.found.back().end) : scan.reached;
  }
}

std::vector<AddressRange> plain_areas_of(pid_t pid) {
  std::vector<AddressRange> areas;
  for (const MemoryRegion& region : memory_map_of(pid)) {
    const bool is_anonymous =
        region.path.empty() || region.path == "[heap]" || region.path.starts_with("[anon:");
    if (is_anonymous && (region.permissions == "rw-p" || region.permissions == "r--p"))
      areas.push_back({region.begin, region.end});
  }
  return areas;
}

std::vector<ScannedPart> parts_to_scan(const std::vector<AddressRange>& areas) {
  std::vector<ScannedPart> parts;
  for (std::size_t i = 0; i < areas.size(); ++i) {
    const std::uint64_t step = std::max(64 * kMiB, round_up(areas[i].bytes() / 256, kMiB));
    for (std::uint64_t at = areas[i].begin; at < areas[i].end; at += step)
      parts.push_back({{at, std::min(at + step, areas[i].end)}, i});
  }
  return parts;
}

// A fork gets all of an area's pages, or none, as with MADV_DONTFORK and MADV_WIPEONFORK. Guard
// pages are left for CRIU to find.
std::vector<AddressRange> inherited_ranges(const std::vector<AddressRange>& areas,
                                           const std::vector<ScannedPart>& parts) {
  std::vector<bool> has_pages(areas.size());
  for (const ScannedPart& part : parts) {
    const auto is_page = [](const page_scan::Region& one) { return one.categories == 0; };
    if (std::ranges::any_of(part.found, is_page)) has_pages[part.area] = true;
  }
  std::vector<AddressRange> joined;
  for (const ScannedPart& part : parts) {
    if (!has_pages[part.area]) continue;
    std::uint64_t at = part.begin;
    for (const page_scan::Region& region : part.found) {
      if (region.categories == 0) continue;
      if (at < region.begin) criu_image::extend(joined, {at, region.begin});
      at = region.end;
    }
    if (at < part.end) criu_image::extend(joined, {at, part.end});
  }
  std::vector<AddressRange> aligned;
  for (const auto [begin, end] : joined) {
    const AddressRange inner{round_up(begin, kForkedRangeAlignment),
                             round_down(end, kForkedRangeAlignment)};
    if (inner.begin < inner.end) aligned.push_back(inner);
  }
  return aligned;
}

bool has_children_in_own_namespace(pid_t pid, const std::string& kind) {
  std::error_code ignored;
  return std::filesystem::read_symlink(proc_path(pid, "ns/" + kind), ignored) ==
         std::filesystem::read_symlink(proc_path(pid, "ns/" + kind + "_for_children"), ignored);
}

}  // namespace

bool ForkedMemory::can_fork(pid_t pid) {
  // Under strict accounting, the fork's share could make the job's own allocations fail.
  static const bool kIsPossible =
      can_scan_for(0) && OrphanedMemory::is_possible() &&
      leading_number(read_text("/proc/sys/vm/overcommit_memory").value_or("")) != 2;
  // A shadow stack looks like any other area, and CRIU changes it.
  const std::string features =
      keyed_value(proc_path(pid, "status"), "x86_Thread_features").value_or("");
  // The first process in a new namespace settles its fate.
  return kIsPossible && features.find("shstk") == std::string::npos &&
         has_children_in_own_namespace(pid, "pid") && has_children_in_own_namespace(pid, "time");
}

ForkedMemory::ForkedMemory(Pipeline& pipeline, pid_t pid, UniqueFd memory, UniqueFd pagemap)
    : pagemap_(std::move(pagemap)) {
  const std::vector<AddressRange> areas = plain_areas_of(pid);
  std::vector<ScannedPart> parts = parts_to_scan(areas);
  const std::size_t tasks = std::min<std::size_t>(pipeline.threads(), parts.size());
  std::atomic<std::size_t> next = 0;
  pipeline.for_each(tasks, [&](std::size_t /*task*/) {
    for (std::size_t i = 0; (i = next++) < parts.size();) scan_part(pagemap_.get(), parts[i]);
  });
  ranges_ = inherited_ranges(areas, parts);
  for (const ScannedPart& part : parts) {
    for (const page_scan::Region& region : part.found) {
      for (const AddressRange& range : criu_image::overlapping(ranges_, {region.begin, region.end}))
        criu_image::extend(pages_,
                           {std::max(range.begin, region.begin), std::min(range.end, region.end)});
    }
  }
  if (pages_.empty()) {
    ranges_.clear();
  } else {
    memory_.emplace(std::move(memory), pages_[0].begin);
  }
}

bool ForkedMemory::read(const PageWindow& window, MutableBytes into) const {
  for (std::size_t first = 0, last = 0; first < window.pages.size() && !into.empty();
       first = ++last) {
    while (last < window.pages.size() && window.pages[last]) ++last;
    const MutableBytes run = into.first(std::min(into.size(), (last - first) * kPageBytes));
    if (!run.empty() && !memory_->read(window.address + first * kPageBytes, run)) return false;
    into = into.subspan(run.size());
  }
  return into.empty();
}

page_frames::Entries ForkedMemory::frames(std::uint64_t address) const {
  using namespace page_frames;
  Entries entries{};
  if (!read_entries(pagemap_.get(), address, entries)) return {};
  for (std::uint64_t& entry : entries) entry = (entry & kPresent) != 0 ? entry & kFrame : 0;
  return entries;
}

}  // namespace ckpt
