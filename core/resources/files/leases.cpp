#include "core/resources/files/leases.h"

#include <sys/sysmacros.h>

#include <algorithm>

#include "core/base/file.h"

namespace ckpt {

Leases::Leases() {
  for (const std::string& line : lines_of("/proc/locks")) {
    // Such as "1: LEASE ACTIVE WRITE 4242 fe:01:1234 0 EOF".
    const std::vector<std::string_view> words = split(line, " :");
    if (words.size() < 8 || words[1] != "LEASE") continue;
    const dev_t device =
        makedev(leading_number(words[5], 16).value_or(0), leading_number(words[6], 16).value_or(0));
    all_.emplace(leading_number(words[7]).value_or(0), Lease{device, words[3] == "WRITE"});
  }
}

bool Leases::would_break(const struct stat& status, bool by_writing) const {
  const auto [first, last] = all_.equal_range(status.st_ino);
  return std::any_of(first, last, [&](const auto& entry) {
    // Overlays and subvolumes have device numbers of their own.
    return (entry.second.device == status.st_dev || major(status.st_dev) == 0) &&
           (by_writing || entry.second.is_exclusive);
  });
}

}  // namespace ckpt
