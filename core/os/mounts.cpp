#include "core/os/mounts.h"

#include <algorithm>

#include "core/os/procfs.h"

namespace ckpt {

std::string unescape_mount_text(std::string_view text) {
  std::string plain;
  while (!text.empty()) {
    const bool is_code = text.size() >= 4 && text[0] == '\\';
    plain +=
        is_code ? static_cast<char>(leading_number(text.substr(1, 3), 8).value_or('?')) : text[0];
    text.remove_prefix(is_code ? 4 : 1);
  }
  return plain;
}

std::vector<Mount> parse_mounts(std::string_view table) {
  std::vector<Mount> mounts;
  for (const std::string_view line : split(table, "\n")) {
    const std::vector<std::string_view> words = split(line, " ");
    const auto dash = std::find(words.begin(), words.end(), "-");
    if (dash - words.begin() < 6 || words.end() - dash < 3) continue;
    mounts.push_back({leading_number(words[0]).value_or(0), std::string(words[2]),
                      unescape_mount_text(words[3]), unescape_mount_text(words[4]),
                      std::string(dash[1]), std::string(words.back())});
  }
  return mounts;
}

std::vector<Mount> mounts_of(pid_t pid) {
  return parse_mounts(read_text(proc_path(pid, "mountinfo")).value_or(""));
}

}  // namespace ckpt
