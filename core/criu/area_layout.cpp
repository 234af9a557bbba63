#include "core/criu/area_layout.h"

#include <sys/mman.h>
#include <sys/syscall.h>

#include <set>

#include "core/criu/image_edit.h"

namespace ckpt::criu_image {
namespace {

// From this size on, it matters what an area costs while it is empty.
constexpr std::uint64_t kBigBytes = 64 * kMiB;
// From this one on, that is worth leaving it in several parts.
constexpr std::uint64_t kVastBytes = 4 * kGiB;
// The kernel compares each mmap with its RAM, and not their sum.
constexpr std::uint64_t kMappingBytesMax = kGiB;
// A process may have 65,530 areas.
constexpr std::uint64_t kGapsMax = 4096;

using Cuts = std::set<std::uint64_t>;

struct Part : Area {
  bool is_lent = false;      // it is there only for the children
  bool is_related = false;   // pages pass through it from a parent to a child
  bool is_in_place = false;  // CRIU maps it at once where and as it was, and gives it no pages

  // The parts of a child's area may come from several of the parent's, and join only if those do.
  bool must_be_alike() const { return is_related && is_plain_anonymous() && !is_in_place; }
  std::uint64_t protection_for_criu() const {
    return must_be_alike() ? PROT_READ | PROT_WRITE : protection;
  }
};

struct Family {
  Cuts cuts;
  bool mixes_reserves = false;  // it passes pages between areas with MAP_NORESERVE and without
};

struct Process {
  std::vector<Part> parts;
  std::vector<AddressRange> for_criu;
  std::size_t parent = 0;
  std::size_t founder = 0;
};

std::vector<AddressRange> gaps_between(std::span<const AddressRange> ranges, AddressRange whole) {
  std::vector<AddressRange> gaps;
  for (const AddressRange& range : ranges) {
    if (range.begin > whole.begin) gaps.push_back({whole.begin, range.begin});
    whole.begin = range.end;
  }
  if (whole.begin < whole.end) gaps.push_back(whole);
  return gaps;
}

// The parent gets all that it lacks of the area, so that the child's parts have one origin.
// Otherwise the kernel would not join them, and the child could not resize the area.
void relate(Part& part, Process& parent, Family& family) {
  part.is_related = true;
  std::vector<AddressRange> taken;
  for (const Part& other : overlapping(parent.parts, part)) {
    parent.parts[&other - parent.parts.data()].is_related = true;
    family.mixes_reserves |= ((other.flags ^ part.flags) & MAP_NORESERVE) != 0;
    taken.push_back(other);
  }
  for (const AddressRange& gap : gaps_between(taken, part)) {
    Part lent = part;
    static_cast<AddressRange&>(lent) = gap;
    lent.is_lent = true;
    parent.parts.insert(first_after(parent.parts, gap.begin), lent);
  }
}

void cut_out_gaps(const Process& process, const Part& part, Cuts& cuts) {
  if (!part.is_plain() || part.bytes() < kVastBytes) return;
  for (const AddressRange& gap : gaps_between(overlapping(process.for_criu, part), part)) {
    if (gap.bytes() >= std::max(kBigBytes, part.bytes() / kGapsMax))
      cuts.insert({gap.begin, gap.end});
  }
}

Part slice(Part part, AddressRange range) {
  if ((part.status & kFilePrivate) != 0) part.offset += range.begin - part.begin;
  static_cast<AddressRange&>(part) = range;
  return part;
}

void add_in_place(Part part, std::vector<Part>& parts) {
  part.is_in_place = true;
  const bool is_counted = (part.protection & PROT_WRITE) != 0 && (part.flags & MAP_NORESERVE) == 0;
  const std::uint64_t step =
      is_counted && part.is_plain_anonymous() ? kMappingBytesMax : part.bytes();
  for (std::uint64_t at = part.begin; at < part.end; at += step)
    parts.push_back(slice(part, {at, std::min(at + step, part.end)}));
}

std::vector<Part> cut_parts(const Process& process, const Family& family) {
  std::vector<Part> parts;
  for (const Part& whole : process.parts) {
    Cuts cuts = {whole.end};
    if (!whole.is_related) {
      cut_out_gaps(process, whole, cuts);
    } else if (whole.is_plain_anonymous()) {
      cuts.insert(family.cuts.lower_bound(whole.begin), family.cuts.lower_bound(whole.end));
    }
    cuts.erase(whole.begin);
    const bool spares =
        whole.is_plain() && whole.bytes() >= (whole.is_related ? kVastBytes : kBigBytes);
    std::uint64_t begin = whole.begin;
    for (const std::uint64_t end : cuts) {
      Part part = slice(whole, {std::exchange(begin, end), end});
      if (spares && overlapping(process.for_criu, part).empty()) {
        add_in_place(part, parts);
        continue;
      }
      if (family.mixes_reserves && part.must_be_alike()) part.flags |= MAP_NORESERVE;
      parts.push_back(part);
    }
  }
  return parts;
}

// CRIU prepares only the areas whose status is private. The flags for mmap stay as they are.
std::uint64_t status_of(const Part& part) {
  if (!part.is_in_place) return part.status;
  return kRegular | kNoProtWrite | ((part.status & kFilePrivate) != 0 ? kFileShared : 0);
}

std::string entry_with(const AddressSpace& space, const std::vector<Part>& parts) {
  std::string text = Edit<MmEntry>(space.entry).erase(MmEntry::kVmas).text();
  protozero::pbf_builder<MmEntry> memory(text);
  for (const Part& part : parts) {
    using enum VmaEntry;
    Edit<VmaEntry> area(part.entry);
    area.set(kStart, part.begin).set(kEnd, part.end).set(kPgoff, part.offset);
    area.set(kProt, part.protection_for_criu())
        .set(kFlags, part.flags)
        .set(kStatus, status_of(part));
    if (part.is_lent) area.erase(kMadv);
    memory.add_bytes(MmEntry::kVmas, area.text());
  }
  for (const Message& guard : space.guards) memory.add_bytes(MmEntry::kVmas, guard);
  return text;
}

// An inherited area has the protection of the first ancestor that mapped it, and CRIU corrects that
// only if the area is not writable.
bool inherits_other_protection(const std::vector<AddressSpace>& spaces,
                               const std::vector<Process>& processes, std::size_t i,
                               const Part& part) {
  if ((part.protection & PROT_WRITE) == 0 || part.is_in_place) return false;
  for (; spaces[i].parent != nullptr; i = processes[i].parent) {
    const Part* other = range_at(processes[processes[i].parent].parts, part.begin);
    if (other == nullptr || other->begin != part.begin || other->end != part.end ||
        !part.can_inherit(*other))
      break;
    if ((other->protection_for_criu() | PROT_WRITE) != part.protection) return true;
  }
  return false;
}

}  // namespace

std::vector<AreaLayout> lay_out_areas(const std::vector<AddressSpace>& spaces,
                                      const std::vector<PageSupply>& supplies) {
  std::vector<Process> processes(spaces.size());
  for (std::size_t i = 0; i < spaces.size(); ++i) {
    Process& process = processes[i];
    for (const Area& area : spaces[i].areas) process.parts.push_back({area});
    for (const PageRun& run : supplies[i].pages.by_criu)
      extend(process.for_criu, {run.address, run.address + run.bytes});
    if (spaces[i].parent != nullptr) process.parent = spaces[i].parent - spaces.data();
    process.founder = spaces[i].is_forked ? processes[process.parent].founder : i;
  }

  // Children first, since an area that is lent to them may in turn be inherited.
  std::map<std::size_t, Family> families;  // by founder
  for (std::size_t i = spaces.size(); i-- > 0;) {
    Process& process = processes[i];
    Family& family = families[process.founder];
    for (Part& part : process.parts) {
      if (!overlapping(supplies[i].inherited, part).empty())
        relate(part, processes[process.parent], family);
      if (!part.is_related) continue;
      family.cuts.insert({part.begin, part.end});
      cut_out_gaps(process, part, family.cuts);
    }
  }

  std::vector<AreaLayout> layouts(spaces.size());
  for (std::size_t i = 0; i < spaces.size(); ++i) {
    Process& process = processes[i];
    process.parts = cut_parts(process, families[process.founder]);
    layouts[i].entry = entry_with(spaces[i], process.parts);
    std::vector<MemoryCall>& calls = layouts[i].calls;
    for (const Part& part : process.parts) {
      if (part.is_lent) {
        calls.push_back({SYS_munmap, part.begin, part.bytes()});
      } else if (part.protection != part.protection_for_criu() ||
                 inherits_other_protection(spaces, processes, i, part)) {
        calls.push_back({SYS_mprotect, part.begin, part.bytes(), part.protection});
      }
    }
    for (const AddressRange& range : supplies[i].unwanted)
      calls.push_back({SYS_madvise, range.begin, range.bytes(), MADV_DONTNEED});
  }
  return layouts;
}

}  // namespace ckpt::criu_image
