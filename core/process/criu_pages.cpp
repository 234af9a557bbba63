#include "core/process/criu_pages.h"

#include <fmt/core.h>
#include <sys/mman.h>

#include <array>
#include <optional>
#include <protozero/pbf_reader.hpp>
#include <set>

#include "core/base/file.h"
#include "core/format/limits.h"

// An image is two magic numbers, then protobuf messages, each after its length. The field numbers
// and flags below are those of CRIU's images/*.proto and criu/include/image.h.
namespace ckpt {
namespace {

using Message = protozero::pbf_reader;
constexpr std::uint64_t kPage = 4 * kKiB;
constexpr std::size_t kMagicBytes = 8;

struct NotUnderstood : std::exception {};

// The messages of an image, each with its length in front.
std::vector<Bytes> entries_of(Bytes image) {
  if (image.size() < kMagicBytes) throw NotUnderstood();
  std::vector<Bytes> entries;
  for (image = image.subspan(kMagicBytes); !image.empty();) {
    if (image.size() < 4 || load<std::uint32_t>(image) > image.size() - 4) throw NotUnderstood();
    entries.push_back(image.first(4 + load<std::uint32_t>(image)));
    image = image.subspan(entries.back().size());
  }
  if (entries.empty()) throw NotUnderstood();
  return entries;
}

Message message_in(Bytes entry) {
  return {reinterpret_cast<const char*>(entry.data()) + 4, entry.size() - 4};
}

std::vector<Message> children(Message message, std::uint32_t field) {
  std::vector<Message> found;
  while (message.next(field, protozero::pbf_wire_type::length_delimited)) {
    found.push_back(message.get_message());
  }
  return found;
}

// The numbers in a message's first fields, by field number. [0] counts all its other fields.
template <std::size_t LastField>
std::array<std::uint64_t, LastField + 1> numbers_in(Message message) {
  std::array<std::uint64_t, LastField + 1> numbers{};
  while (message.next()) {
    if (message.tag() <= LastField && message.wire_type() == protozero::pbf_wire_type::varint) {
      numbers[message.tag()] = message.get_uint64();
    } else {
      ++numbers[0];
      message.skip();
    }
  }
  return numbers;
}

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
  const auto [other_fields, pages_id] = numbers_in<1>(message_in(entries[0]));
  if (other_fields != 0) throw NotUnderstood();
  Pagemap map{fmt::format("pages-{}.img", pages_id), image.first(kMagicBytes + entries[0].size())};
  for (const Bytes entry : std::span(entries).subspan(1)) {
    const auto [others, address, count, in_parent, flags, long_count] = numbers_in<5>(message_in(entry));
    const std::uint64_t pages = std::max(count, long_count);
    if (others != 0 || in_parent != 0 || (flags & ~kLazy) != kPresent || pages == 0 ||
        pages > kStreamBytesMax / kPage || address > (std::uint64_t{1} << 57U)) {
      throw NotUnderstood();
    }
    map.entries.push_back({entry, address, pages * kPage});
  }
  return map;
}

// Writable memory of one process, as a range of one pagemap's addresses.
struct Window {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  pid_t pid = 0;
  std::uint64_t address = 0;  // of `begin`, in the process
};

void add_windows(pid_t pid, Bytes image, std::map<std::string, std::vector<Window>>& by_pagemap) {
  constexpr std::uint64_t kRegular = 0x1;
  constexpr std::uint64_t kPlainPrivate = kRegular | 0x20 | 0x40 | 0x200;  // heap, file, anonymous
  constexpr std::uint64_t kAnonymousShared = kRegular | 0x100;
  for (const Message& area : children(message_in(entries_of(image)[0]), 14)) {
    const auto [others, begin, end, offset, id, protection, flags, status] = numbers_in<7>(area);
    if ((protection & PROT_WRITE) == 0 || (flags & (MAP_GROWSDOWN | MAP_HUGETLB)) != 0) continue;
    if (status == kAnonymousShared) {
      by_pagemap[fmt::format("pagemap-shmem-{}.img", id)].push_back(
          {offset, offset + (end - begin), pid, begin});
    } else if ((status & kRegular) != 0 && (status & ~kPlainPrivate) == 0) {
      std::vector<Window>& windows = by_pagemap[fmt::format("pagemap-{}.img", pid)];
      if (!windows.empty() && windows.back().end == begin) {
        windows.back().end = end;
      } else {
        windows.push_back({begin, end, pid, begin});
      }
    }
  }
}

// The kernel writes to a thread's rseq area once CRIU has registered it, and we must not undo that.
void add_rseq_areas(Bytes core_image, std::set<std::uint64_t>& areas) {
  for (const Message& thread : children(message_in(entries_of(core_image)[0]), 5)) {
    for (const Message& rseq : children(thread, 15)) areas.insert(numbers_in<1>(rseq)[1]);
  }
}

class Divider {
 public:
  explicit Divider(const CriuFiles& files) {
    for (const auto& [name, image] : files) {
      if (name.starts_with("core-")) add_rseq_areas(image, rseq_areas_);
      if (name.starts_with("pagemap-")) pagemaps_[name] = parse_pagemap(image);
      if (name.starts_with("mm-")) {
        add_windows(static_cast<pid_t>(leading_number(name.substr(3)).value_or(0)), image, windows_);
      }
    }
    for (auto& [name, windows] : windows_) {
      std::sort(windows.begin(), windows.end(),
                [](const Window& a, const Window& b) { return a.begin < b.begin; });
      if (is_shared(name)) continue;
      for (const Window& window : windows) ++processes_with_window_at_[window.begin];
    }
  }

  std::map<std::string, PagesPlan> divide(CriuFiles& slimmer) {
    std::map<std::string, PagesPlan> plans;
    for (const auto& [name, map] : pagemaps_) {
      PagesPlan plan;
      std::vector<std::byte> image(map.head.begin(), map.head.end());
      std::uint64_t offset = 0;
      for (const Pages& pages : map.entries) {
        if (const Window* window = window_for(name, pages)) {
          plan.by_ckpt.push_back(
              {offset, pages.bytes, window->pid, window->address + (pages.address - window->begin)});
        } else {
          plan.by_criu.push_back({offset, pages.bytes});
          image.insert(image.end(), pages.entry.begin(), pages.entry.end());
        }
        offset += pages.bytes;
      }
      if (plan.by_ckpt.empty()) continue;
      slimmer[name] = std::move(image);
      plans[map.pages_file] = std::move(plan);
    }
    return plans;
  }

 private:
  static bool is_shared(const std::string& pagemap) { return pagemap.starts_with("pagemap-shmem-"); }

  const Window* window_for(const std::string& pagemap, const Pages& pages) {
    const std::vector<Window>& windows = windows_[pagemap];
    const auto after = std::partition_point(
        windows.begin(), windows.end(), [&](const Window& w) { return w.begin <= pages.address; });
    if (after == windows.begin() || pages.address + pages.bytes > (after - 1)->end) return nullptr;
    const Window& window = *(after - 1);
    // CRIU lets forked processes share their equal pages again, which we would not.
    if (!is_shared(pagemap) && processes_with_window_at_[window.begin] > 1) return nullptr;
    const std::uint64_t address = window.address + (pages.address - window.begin);
    const auto rseq = rseq_areas_.lower_bound(address);
    return rseq != rseq_areas_.end() && *rseq < address + pages.bytes ? nullptr : &window;
  }

  std::map<std::string, Pagemap> pagemaps_;
  std::map<std::string, std::vector<Window>> windows_;
  std::map<std::uint64_t, int> processes_with_window_at_;
  std::set<std::uint64_t> rseq_areas_;
};

}  // namespace

bool describes_pages(const std::string& name) {
  return name.starts_with("pagemap-") || name.starts_with("mm-") || name.starts_with("core-");
}

std::map<std::string, PagesPlan> divide_pages(CriuFiles& files) {
  CriuFiles slimmer;
  std::map<std::string, PagesPlan> plans;
  try {
    plans = Divider(files).divide(slimmer);
  } catch (const NotUnderstood&) {
    return {};
  } catch (const protozero::exception&) {
    return {};
  }
  for (auto& [name, image] : slimmer) files[name] = std::move(image);
  return plans;
}

}  // namespace ckpt
