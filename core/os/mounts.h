#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace ckpt {

/// A line of /proc/PID/mountinfo.
struct Mount {
  std::uint64_t id = 0;
  std::string device;
  std::string root;  ///< What of the file system it shows.
  std::string point;
  std::string type;
  std::string options;  ///< Of the file system, and not yet unescaped.
};

std::vector<Mount> parse_mounts(std::string_view table);
std::vector<Mount> mounts_of(pid_t pid);

/// The kernel spells white space, commas and backslashes in that table as \NNN.
std::string unescape_mount_text(std::string_view text);

}  // namespace ckpt
