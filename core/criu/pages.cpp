#include "core/criu/pages.h"

#include <fmt/core.h>
#include <sys/mman.h>

#include "core/criu/area_layout.h"
#include "core/criu/image_edit.h"

namespace ckpt {
namespace {

using namespace criu_image;

class Planner {
 public:
  explicit Planner(const CriuFiles& files) : files_(files), spaces_(read_address_spaces(files)) {
    read_file_table();
  }

  MemoryPlan plan(const PiecesOfFile& pieces_of, CriuFiles& changed) {
    std::vector<PageSupply> supplies = supply_pages(spaces_, pieces_of);
    std::vector<AreaLayout> layouts = lay_out_areas(spaces_, supplies);
    for (std::size_t i = 0; i < spaces_.size(); ++i) {
      const AddressSpace& space = spaces_[i];
      const std::string name = fmt::format("mm-{}.img", space.pid);
      const auto magic = files_.at(name).begin();
      append_entry(changed[name] = {magic, magic + kMagicBytes}, text_bytes(layouts[i].entry));
      if (!layouts[i].calls.empty()) plan_.calls[space.pid] = std::move(layouts[i].calls);
      plan_.private_bytes += supplies[i].new_bytes;
      changed[fmt::format("pagemap-{}.img", space.pid)] =
          divide(space.pagemap, std::move(supplies[i].pages));
      for (const Area& area : space.areas) note_area(space, area);
    }
    for (auto& [id, windows] : shared_windows_) {
      const auto image = files_.find(fmt::format("pagemap-shmem-{}.img", id));
      if (image == files_.end()) continue;
      const Pagemap map(image->second);
      changed[image->first] = divide(map, supply_shared(map, windows));
    }
    return std::move(plan_);
  }

 private:
  // Shared memory that one process can write, by its offsets.
  struct Window : AddressRange {
    pid_t pid = 0;
    std::uint64_t address = 0;  // of `begin`, in the process
  };

  void read_file_table() {
    std::map<std::uint64_t, std::uint64_t> memory_of_inode;
    for (const Message& entry : messages_of(files_, "memfd.img")) {
      const Numbers<MemfdInodeEntry> inode(entry);
      memory_of_inode[inode[MemfdInodeEntry::kInodeId]] = inode[MemfdInodeEntry::kShmid];
    }
    for (const Message& entry : messages_of(files_, "files.img")) {
      const std::uint64_t id = Numbers<FileEntry>(entry)[FileEntry::kId];
      for (const Message& file : children(entry, FileEntry::kReg)) {
        for (const Message& name : children(file, RegFileEntry::kName))
          paths_[id] = name.to_string();
      }
      for (const Message& memfd : children(entry, FileEntry::kMemfd)) {
        const auto memory =
            memory_of_inode.find(Numbers<MemfdFileEntry>(memfd)[MemfdFileEntry::kInodeId]);
        if (memory != memory_of_inode.end()) memory_of_memfd_[id] = memory->second;
      }
    }
  }

  // Returns the pagemap that CRIU is to see.
  std::vector<std::byte> divide(const Pagemap& map, PagesPlan division) {
    const auto [entry, is_new] =
        plan_.pages_files.emplace(pages_file(map.file), std::move(division));
    if (!is_new) throw NotUnderstood();
    return map.image_with(entry->second.by_criu);
  }

  void note_area(const AddressSpace& space, const Area& area) {
    if (area.status == (kRegular | kFilePrivate) && paths_.contains(area.file)) {
      std::vector<PageRun>& parts = plan_.file_pages[paths_[area.file]];
      // CRIU checks the build id in each mapped file's header.
      if (parts.empty()) parts.push_back({0, 2 * kPageBytes});
      for (const Pages& pages : overlapping(space.pagemap.entries, area)) {
        const std::uint64_t begin = std::max(area.begin, pages.begin);
        parts.push_back(
            {area.offset + (begin - area.begin), std::min(area.end, pages.end) - begin});
      }
    }
    if (!area.can_be_filled()) return;
    if ((area.advice >> MADV_WIPEONFORK & 1U) != 0) plan_.wiped_on_fork[space.pid].push_back(area);
    const Window window{{area.offset, area.offset + area.bytes()}, space.pid, area.begin};
    if (area.status == (kRegular | kAnonymousShared)) {
      shared_windows_[area.file].push_back(window);
    } else if (area.status == (kRegular | kFileShared | kMemfd) &&
               memory_of_memfd_.contains(area.file)) {
      shared_windows_[memory_of_memfd_[area.file]].push_back(window);
    }
  }

  PagesPlan supply_shared(const Pagemap& map, std::vector<Window>& windows) const {
    std::ranges::sort(windows, {}, &Window::begin);
    PagesPlan division;
    for (const Pages& pages : map.entries) {
      PageRun run{pages.offset, pages.bytes(), 0, pages.begin, map.file};
      const auto after = std::ranges::upper_bound(windows, pages.begin, {}, &Window::begin);
      if (after != windows.begin() && pages.end <= (after - 1)->end) {
        const Window& window = *(after - 1);
        const std::uint64_t address = window.address + (pages.begin - window.begin);
        if (!has_rseq_area({address, address + run.bytes})) {
          run.pid = window.pid;
          run.address = address;
        }
      }
      (run.pid != 0 ? division.by_ckpt : division.by_criu).push_back(run);
    }
    return division;
  }

  bool has_rseq_area(AddressRange range) const {
    return std::ranges::any_of(spaces_, [&](const AddressSpace& space) {
      const auto rseq = std::ranges::lower_bound(space.rseq_areas, range.begin);
      return rseq != space.rseq_areas.end() && *rseq < range.end;
    });
  }

  const CriuFiles& files_;
  const std::vector<AddressSpace> spaces_;
  std::map<std::uint64_t, std::string> paths_;  // by file id
  std::map<std::uint64_t, std::uint64_t> memory_of_memfd_;
  std::map<std::uint64_t, std::vector<Window>> shared_windows_;
  MemoryPlan plan_;
};

}  // namespace

std::string pages_file(std::uint64_t number) { return fmt::format("pages-{}.img", number); }

bool describes_pages(const std::string& name) {
  return name.starts_with("pagemap-") || name.starts_with("mm-") || name.starts_with("core-") ||
         name == "files.img" || name == "memfd.img" || name == "pstree.img";
}

std::optional<PageCuts> cuts_by_address(Bytes pagemap) {
  Pagemap map;
  try {
    map = Pagemap(pagemap);
  } catch (const protozero::exception&) {
    return std::nullopt;
  }
  PageCuts cuts{pages_file(map.file), {}};
  for (const Pages& pages : map.entries) {
    if (cuts.windows.size() + pages.bytes() / kPageWindowBytes > kExtentsMax) return std::nullopt;
    for (std::uint64_t at = pages.begin; at < pages.end;) {
      const std::uint64_t start = round_down(at, kPageWindowBytes);
      if (cuts.windows.empty() || cuts.windows.back().address != start)
        cuts.windows.push_back({pages.offset + (at - pages.begin), start});
      const std::uint64_t end = std::min(start + kPageWindowBytes, pages.end);
      PageSet& set = cuts.windows.back().pages;
      set |= ~PageSet() >> (set.size() - (end - at) / kPageBytes) << ((at - start) / kPageBytes);
      at = end;
    }
  }
  return cuts;
}

MemoryPlan plan_memory(CriuFiles& files, const PiecesOfFile& pieces_of) {
  CriuFiles changed;
  MemoryPlan plan;
  try {
    plan = Planner(files).plan(pieces_of, changed);
  } catch (const protozero::exception&) {
    return {};
  }
  for (auto& [name, image] : changed) files[name] = std::move(image);
  return plan;
}

}  // namespace ckpt
