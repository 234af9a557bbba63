#include "core/criu/address_space.h"

#include <fmt/core.h>
#include <sys/mman.h>

#include "core/criu/image_edit.h"

namespace ckpt::criu_image {
namespace {

constexpr std::uint64_t kLazy = 2;
constexpr std::uint64_t kPresent = 4;
constexpr std::uint64_t kUsualAddressesEnd = std::uint64_t{1} << 47U;

Area area_from(Message entry) {
  using enum VmaEntry;
  const Numbers<VmaEntry> field(entry);
  return {{field[kStart], field[kEnd]},
          entry,
          field[kPgoff],
          field[kShmid],
          field[kProt],
          field[kFlags],
          field[kStatus],
          field[kMadv]};
}

void read_areas(AddressSpace& space) {
  for (const Message& entry : children(space.entry, MmEntry::kVmas)) {
    const Area area = area_from(entry);
    if ((area.status & kGuard) != 0) {
      space.guards.push_back(entry);
      continue;
    }
    if (area.begin >= area.end || (!space.areas.empty() && area.begin < space.areas.back().end))
      throw NotUnderstood();
    space.areas.push_back(area);
  }
}

void read_thread(const CriuFiles& files, std::uint32_t thread, AddressSpace& space) {
  for (const Message& core : messages_of(files, fmt::format("core-{}.img", thread))) {
    for (const Message& rseq :
         children(child(core, CoreEntry::kThreadCore), ThreadCoreEntry::kRseqEntry))
      space.rseq_areas.push_back(Numbers<RseqEntry>(rseq)[RseqEntry::kRseqAbiPointer]);
  }
}

}  // namespace

bool Area::is_plain() const {
  const std::uint64_t kind = status & ~kHeap;
  return (kind == (kRegular | kAnonymousPrivate) || kind == (kRegular | kFilePrivate)) &&
         (flags & ~std::uint64_t{MAP_ANONYMOUS | MAP_NORESERVE}) == MAP_PRIVATE &&
         end <= kUsualAddressesEnd;
}

bool Area::can_be_filled() const {
  return (protection & PROT_WRITE) != 0 && (flags & (MAP_GROWSDOWN | MAP_HUGETLB)) == 0;
}

// As check_cow_vmas in CRIU's criu/mem.c.
bool Area::can_inherit(const Area& other) const {
  const auto is_private = [](const Area& area) {
    return (area.status & (kAnonymousPrivate | kFilePrivate)) != 0 &&
           (area.flags & MAP_HUGETLB) == 0;
  };
  return is_private(*this) && is_private(other) &&
         ((flags ^ other.flags) & (MAP_GROWSDOWN | MAP_ANONYMOUS)) == 0 &&
         ((flags & MAP_ANONYMOUS) != 0 || file == other.file);
}

Pagemap::Pagemap(Bytes image) {
  const std::vector<Bytes> messages = entries_of(image);
  const Numbers<PagemapHead> first(message_in(messages[0]));
  if (!first.ends_by(PagemapHead::kPagesId)) throw NotUnderstood();
  head = image.first(kMagicBytes + messages[0].size());
  file = first[PagemapHead::kPagesId];
  std::uint64_t offset = 0;
  for (const Bytes entry : std::span(messages).subspan(1)) {
    using enum PagemapEntry;
    const Numbers<PagemapEntry> field(message_in(entry));
    const std::uint64_t address = field[kVaddr];
    const std::uint64_t pages = std::max(field[kCompatNrPages], field[kNrPages]);
    if (!field.ends_by(kNrPages) || field[kInParent] != 0 || (field[kFlags] & ~kLazy) != kPresent ||
        pages == 0 || pages > (kStreamBytesMax - offset) / kPageBytes ||
        address > (std::uint64_t{1} << 57U) || address % kPageBytes != 0 ||
        (!entries.empty() && address < entries.back().end)) {
      throw NotUnderstood();
    }
    entries.push_back({{address, address + pages * kPageBytes}, offset});
    offset += pages * kPageBytes;
  }
}

std::vector<std::byte> Pagemap::image_with(const std::vector<PageRun>& runs) const {
  std::vector<std::byte> image(head.begin(), head.end());
  for (const PageRun& run : runs) {
    // CRIU counts some of this in 32 bits.
    for (std::uint64_t done = 0; done < run.bytes; done += kGiB) {
      using enum PagemapEntry;
      Edit<PagemapEntry> entry;
      entry.set(kVaddr, run.address + done).set(kFlags, kPresent);
      entry.set(kCompatNrPages, std::min(kGiB, run.bytes - done) / kPageBytes);
      append_entry(image, text_bytes(entry.text()));
    }
  }
  return image;
}

std::vector<AddressSpace> read_address_spaces(const CriuFiles& files) {
  const std::vector<Message> tree = messages_of(files, "pstree.img");
  std::vector<AddressSpace> spaces;
  spaces.reserve(tree.size());  // they point to each other
  std::map<std::uint64_t, const AddressSpace*> by_pid;
  for (const Message& process : tree) {
    const Numbers<PstreeEntry> ids(process);
    const auto pid = static_cast<pid_t>(ids[PstreeEntry::kPid]);
    const std::vector<Message> memory = messages_of(files, fmt::format("mm-{}.img", pid));
    const auto pagemap = files.find(fmt::format("pagemap-{}.img", pid));
    if (memory.empty() || pagemap == files.end()) continue;
    AddressSpace& space = spaces.emplace_back(
        AddressSpace{.pid = pid, .entry = memory[0], .pagemap = Pagemap(pagemap->second)});
    read_areas(space);
    for (protozero::pbf_message<PstreeEntry> reader(process);
         reader.next(PstreeEntry::kThreads, protozero::pbf_wire_type::varint);)
      read_thread(files, reader.get_uint32(), space);
    std::ranges::sort(space.rseq_areas);

    if (const auto parent = by_pid.find(ids[PstreeEntry::kPpid]); parent != by_pid.end()) {
      const Numbers<MmEntry> own(space.entry);
      const Numbers<MmEntry> parents(parent->second->entry);
      if (own[MmEntry::kExeFileId] == parents[MmEntry::kExeFileId]) space.parent = parent->second;
      space.is_forked =
          space.parent != nullptr && own[MmEntry::kMmStartStack] == parents[MmEntry::kMmStartStack];
    }
    if (!by_pid.emplace(pid, &space).second) throw NotUnderstood();
  }
  return spaces;
}

void extend(std::vector<AddressRange>& ranges, AddressRange range) {
  if (ranges.empty() || ranges.back().end != range.begin) return ranges.push_back(range);
  ranges.back().end = range.end;
}

}  // namespace ckpt::criu_image
