#include "core/criu/pages.h"

#include <fmt/core.h>
#include <sys/mman.h>

#include <set>

#include "core/base/file.h"
#include "core/criu/image.h"
#include "core/format/limits.h"

namespace ckpt {
namespace {

using namespace criu_image;

constexpr std::uint64_t kPage = 4 * kKiB;

// What an area of memory is: the VMA_ flags of CRIU's criu/include/image.h.
constexpr std::uint64_t kRegular = 0x1;
constexpr std::uint64_t kHeap = 0x20;
constexpr std::uint64_t kFilePrivate = 0x40;
constexpr std::uint64_t kFileShared = 0x80;
constexpr std::uint64_t kAnonymousShared = 0x100;
constexpr std::uint64_t kAnonymousPrivate = 0x200;
constexpr std::uint64_t kMemfd = 0x4000;

struct Pages {
  Bytes entry;
  std::uint64_t address = 0;  // in shared memory, an offset
  std::uint64_t bytes = 0;
};

struct Pagemap {
  std::string pages_file;
  Bytes head;
  std::vector<Pages> entries;
};

Pagemap parse_pagemap(Bytes image) {
  constexpr std::uint64_t kLazy = 2;
  constexpr std::uint64_t kPresent = 4;
  const std::vector<Bytes> entries = entries_of(image);
  const Numbers<PagemapHead> head(message_in(entries[0]));
  if (!head.ends_by(PagemapHead::kPagesId)) throw NotUnderstood();
  Pagemap map{fmt::format("pages-{}.img", head[PagemapHead::kPagesId]),
              image.first(kMagicBytes + entries[0].size())};
  for (const Bytes entry : std::span(entries).subspan(1)) {
    using enum PagemapEntry;
    const Numbers<PagemapEntry> field(message_in(entry));
    const std::uint64_t address = field[kVaddr];
    const std::uint64_t pages = std::max(field[kCompatNrPages], field[kNrPages]);
    if (!field.ends_by(kNrPages) || field[kInParent] != 0 || (field[kFlags] & ~kLazy) != kPresent ||
        pages == 0 || pages > kStreamBytesMax / kPage || address > (std::uint64_t{1} << 57U)) {
      throw NotUnderstood();
    }
    map.entries.push_back({entry, address, pages * kPage});
  }
  return map;
}

class Planner {
 public:
  explicit Planner(const CriuFiles& files) {
    if (files.contains("files.img")) read_file_table(files);
    for (const auto& [name, image] : files) {
      if (name.starts_with("core-")) read_thread(image);
      if (name.starts_with("pagemap-")) pagemaps_[name] = parse_pagemap(image);
      if (name.starts_with("mm-")) {
        read_areas(static_cast<pid_t>(leading_number(name.substr(3)).value_or(0)), image);
      }
    }
    for (auto& [name, windows] : windows_) {
      std::sort(windows.begin(), windows.end(),
                [](const Window& a, const Window& b) { return a.begin < b.begin; });
      if (is_shared(name)) continue;
      for (const Window& window : windows) ++processes_with_window_at_[window.begin];
    }
  }

  MemoryPlan plan(CriuFiles& reduced_pagemaps) {
    MemoryPlan memory;
    // CRIU checks the build id in each mapped file's header.
    for (const auto& [name, areas] : file_areas_) {
      for (const FileArea& area : areas) memory.file_pages[paths_[area.file]] = {{0, 2 * kPage}};
    }
    for (const auto& [name, map] : pagemaps_) {
      PagesPlan division;
      std::vector<std::byte> image(map.head.begin(), map.head.end());
      std::uint64_t offset = 0;
      for (const Pages& pages : map.entries) {
        if (const Window* window = window_for(name, pages)) {
          division.by_ckpt.push_back({offset, pages.bytes, window->pid, window->locate(pages)});
        } else {
          division.by_criu.push_back({offset, pages.bytes});
          image.insert(image.end(), pages.entry.begin(), pages.entry.end());
        }
        offset += pages.bytes;
        note_file_pages(file_areas_[name], pages, memory);
      }
      if (division.by_ckpt.empty()) continue;
      reduced_pagemaps[name] = std::move(image);
      memory.pages_files[map.pages_file] = std::move(division);
    }
    return memory;
  }

 private:
  // Writable memory of one process, as a range of one pagemap's addresses.
  struct Window {
    std::uint64_t begin = 0;
    std::uint64_t end = 0;
    pid_t pid = 0;
    std::uint64_t address = 0;  // of `begin`, in the process

    std::uint64_t locate(const Pages& pages) const { return address + (pages.address - begin); }
  };

  struct FileArea {
    std::uint64_t begin = 0;
    std::uint64_t end = 0;
    std::uint64_t file = 0;
    std::uint64_t offset = 0;
  };

  static std::string shared_pagemap(std::uint64_t id) {
    return fmt::format("pagemap-shmem-{}.img", id);
  }
  static bool is_shared(const std::string& pagemap) {
    return pagemap.starts_with("pagemap-shmem-");
  }

  void read_file_table(const CriuFiles& files) {
    std::map<std::uint64_t, std::uint64_t> memory_of_inode;
    if (files.contains("memfd.img")) {
      for (const Bytes entry : entries_of(files.at("memfd.img"))) {
        const Numbers<MemfdInodeEntry> inode(message_in(entry));
        memory_of_inode[inode[MemfdInodeEntry::kInodeId]] = inode[MemfdInodeEntry::kShmid];
      }
    }
    for (const Bytes entry : entries_of(files.at("files.img"))) {
      const std::uint64_t id = Numbers<FileEntry>(message_in(entry))[FileEntry::kId];
      for (const Message& file : children(message_in(entry), FileEntry::kReg)) {
        for (const Message& name : children(file, RegFileEntry::kName))
          paths_[id] = name.to_string();
      }
      for (const Message& memfd : children(message_in(entry), FileEntry::kMemfd)) {
        const auto memory =
            memory_of_inode.find(Numbers<MemfdFileEntry>(memfd)[MemfdFileEntry::kInodeId]);
        if (memory != memory_of_inode.end()) memory_of_memfd_[id] = memory->second;
      }
    }
  }

  // The kernel writes to a thread's rseq area once CRIU has registered it. We must not undo that.
  void read_thread(Bytes image) {
    for (const Message& thread :
         children(message_in(entries_of(image)[0]), CoreEntry::kThreadCore)) {
      for (const Message& rseq : children(thread, ThreadCoreEntry::kRseqEntry)) {
        rseq_areas_.insert(Numbers<RseqEntry>(rseq)[RseqEntry::kRseqAbiPointer]);
      }
    }
  }

  void read_areas(pid_t pid, Bytes image) {
    const std::string own = fmt::format("pagemap-{}.img", pid);
    for (const Message& area : children(message_in(entries_of(image)[0]), MmEntry::kVmas)) {
      const Numbers<VmaEntry> field(area);
      const std::uint64_t begin = field[VmaEntry::kStart];
      const std::uint64_t end = field[VmaEntry::kEnd];
      const std::uint64_t offset = field[VmaEntry::kPgoff];
      const std::uint64_t id = field[VmaEntry::kShmid];
      const std::uint64_t protection = field[VmaEntry::kProt];
      const std::uint64_t flags = field[VmaEntry::kFlags];
      const std::uint64_t status = field[VmaEntry::kStatus];
      if (status == (kRegular | kFilePrivate) && paths_.contains(id)) {
        file_areas_[own].push_back({begin, end, id, offset});
      }
      if ((protection & PROT_WRITE) == 0 || (flags & (MAP_GROWSDOWN | MAP_HUGETLB)) != 0) continue;

      const Window shared{offset, offset + (end - begin), pid, begin};
      if (status == (kRegular | kAnonymousShared)) {
        windows_[shared_pagemap(id)].push_back(shared);
      } else if (status == (kRegular | kFileShared | kMemfd) && memory_of_memfd_.contains(id)) {
        windows_[shared_pagemap(memory_of_memfd_[id])].push_back(shared);
      } else if ((status & ~(kHeap | kFilePrivate | kAnonymousPrivate)) == kRegular) {
        std::vector<Window>& windows = windows_[own];
        if (windows.empty() || windows.back().end != begin)
          windows.push_back({begin, end, pid, begin});
        windows.back().end = end;
      }
    }
  }

  void note_file_pages(const std::vector<FileArea>& areas, const Pages& pages, MemoryPlan& memory) {
    const std::uint64_t end = pages.address + pages.bytes;
    auto area = std::partition_point(areas.begin(), areas.end(),
                                     [&](const FileArea& a) { return a.end <= pages.address; });
    for (; area != areas.end() && area->begin < end; ++area) {
      const std::uint64_t begin = std::max(area->begin, pages.address);
      memory.file_pages[paths_[area->file]].push_back(
          {area->offset + (begin - area->begin), std::min(area->end, end) - begin});
    }
  }

  const Window* window_for(const std::string& pagemap, const Pages& pages) {
    const std::vector<Window>& windows = windows_[pagemap];
    const auto after = std::partition_point(
        windows.begin(), windows.end(), [&](const Window& w) { return w.begin <= pages.address; });
    if (after == windows.begin() || pages.address + pages.bytes > (after - 1)->end) return nullptr;
    const Window& window = *(after - 1);
    // CRIU lets forked processes share their equal pages again, which we would not.
    if (!is_shared(pagemap) && processes_with_window_at_[window.begin] > 1) return nullptr;
    const auto rseq = rseq_areas_.lower_bound(window.locate(pages));
    return rseq != rseq_areas_.end() && *rseq < window.locate(pages) + pages.bytes ? nullptr
                                                                                   : &window;
  }

  std::map<std::uint64_t, std::string> paths_;  // by file id
  std::map<std::uint64_t, std::uint64_t> memory_of_memfd_;
  std::set<std::uint64_t> rseq_areas_;
  std::map<std::uint64_t, int> processes_with_window_at_;
  // By pagemap
  std::map<std::string, Pagemap> pagemaps_;
  std::map<std::string, std::vector<Window>> windows_;
  std::map<std::string, std::vector<FileArea>> file_areas_;
};

}  // namespace

bool describes_pages(const std::string& name) {
  return name.starts_with("pagemap-") || name.starts_with("mm-") || name.starts_with("core-") ||
         name == "files.img" || name == "memfd.img";
}

std::optional<PageCuts> cuts_by_address(Bytes pagemap) {
  Pagemap map;
  try {
    map = parse_pagemap(pagemap);
  } catch (const protozero::exception&) {
    return std::nullopt;
  }
  PageCuts cuts{map.pages_file, {}};
  std::uint64_t offset = 0;
  std::uint64_t window = 0;
  for (const Pages& pages : map.entries) {
    for (std::uint64_t at = pages.address; at < pages.address + pages.bytes;
         at = round_down(at, kPageWindowBytes) + kPageWindowBytes) {
      if (std::exchange(window, at / kPageWindowBytes) != at / kPageWindowBytes)
        cuts.offsets.push_back(offset + (at - pages.address));
      if (cuts.offsets.size() > kExtentsMax) return std::nullopt;
    }
    offset += pages.bytes;
  }
  return cuts;
}

MemoryPlan plan_memory(CriuFiles& files) {
  CriuFiles reduced_pagemaps;
  MemoryPlan plan;
  try {
    plan = Planner(files).plan(reduced_pagemaps);
  } catch (const protozero::exception&) {
    return {};
  }
  for (auto& [name, image] : reduced_pagemaps) files[name] = std::move(image);
  return plan;
}

}  // namespace ckpt
