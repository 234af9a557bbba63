#include "core/tracker/memory/spare_ram.h"

#include <algorithm>
#include <array>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <string_view>

namespace ckpt::tracker {
namespace {

using Line = std::array<char, PATH_MAX>;

// Version 1 has a number above this for "max".
constexpr std::uint64_t kNoLimit = std::uint64_t{1} << 62U;

// The names that a version of cgroups has.
struct Hierarchy {
  const char* mark;  // in /proc/self/cgroup, before the path
  const char* mount;
  const char* limit;
  const char* anonymous;
  const char* shared;
};
constexpr std::array<Hierarchy, 2> kHierarchies = {{
    {"0::", "/sys/fs/cgroup", "memory.max", "anon ", "shmem "},
    {":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss ", "total_shmem "},
}};

// What follows `key` in the first line that has it. It lies in `line`.
std::optional<std::string_view> text_after(const char* key, const char* path, Line& line) {
  std::FILE* file = std::fopen(path, "re");
  if (file == nullptr) return std::nullopt;
  const char* found = nullptr;
  while (found == nullptr && std::fgets(line.data(), sizeof line, file) != nullptr)
    found = std::strstr(line.data(), key);
  static_cast<void>(std::fclose(file));
  if (found == nullptr) return std::nullopt;
  found += std::strlen(key);
  return std::string_view(found, std::strcspn(found, "\n"));
}

std::optional<std::uint64_t> number_after(const char* key, const char* path) {
  Line line;
  const std::optional<std::string_view> text = text_after(key, path, line);
  if (!text || text->empty() || *text == "max") return std::nullopt;
  return std::strtoull(&text->front(), nullptr, 10);
}

// A container may see only its own cgroup, at the mount itself. So one that is missing is skipped.
std::uint64_t spare_in_cgroups(const Hierarchy& names) {
  Line line;
  Line path;
  std::string_view group = text_after(names.mark, "/proc/self/cgroup", line).value_or("");
  const auto number_of = [&](const char* file, const char* key) {
    static_cast<void>(std::snprintf(path.data(), path.size(), "%s%.*s/%s", names.mount,
                                    static_cast<int>(group.size()), group.begin(), file));
    return number_after(key, path.data());
  };
  for (std::uint64_t least = UINT64_MAX;; group = group.substr(0, group.rfind('/'))) {
    if (const std::uint64_t limit = number_of(names.limit, "").value_or(kNoLimit);
        limit < kNoLimit) {
      const std::uint64_t used = number_of("memory.stat", names.anonymous).value_or(0) +
                                 number_of("memory.stat", names.shared).value_or(0);
      least = std::min(least, limit - std::min(used, limit));
    }
    if (!group.starts_with('/')) return least;
  }
}

}  // namespace

std::uint64_t spare_ram_bytes() {
  return std::min({1024 * number_after("MemAvailable:", "/proc/meminfo").value_or(0),
                   spare_in_cgroups(kHierarchies[0]), spare_in_cgroups(kHierarchies[1])});
}

}  // namespace ckpt::tracker
