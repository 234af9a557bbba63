#include "core/resources/consent/job_memfds.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>

#include <set>

#include "core/os/procfs.h"

namespace ckpt {
namespace {

bool link_reads(const Path& link, const std::string& target) {
  std::error_code gone;
  return std::filesystem::read_symlink(link, gone).native() == target;
}

// Empty if the descriptor is another file's by now.
UniqueFd open_memfd_again(const Path& theirs, const std::string& target) {
  const UniqueFd handle = try_open(theirs, O_PATH);
  const Path ours = fmt::format("/proc/self/fd/{}", handle.get());
  return link_reads(ours, target) ? open_file(ours, O_RDWR) : UniqueFd();
}

}  // namespace

bool JobMemfd::set_lock(short type, off_t start, off_t length) const {
  struct flock range {
    .l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = length
  };
  return ::fcntl(fd.get(), F_OFD_SETLK, &range) == 0;
}

std::string memfd_link(std::string_view name) { return fmt::format("/memfd:{} (deleted)", name); }

std::vector<JobMemfd> open_job_memfds(const std::vector<pid_t>& tree, std::string_view name) {
  const std::string target = memfd_link(name);
  std::vector<JobMemfd> found;
  std::set<ino_t> seen;
  for (const pid_t pid : tree) {
    for (const std::string& number : list_directory(proc_path(pid, "fd"))) {
      const Path link = proc_path(pid, "fd/" + number);
      UniqueFd fd = link_reads(link, target) ? open_memfd_again(link, target) : UniqueFd();
      struct stat status {};
      if (fd && ::fstat(fd.get(), &status) == 0 && seen.insert(status.st_ino).second)
        found.push_back({pid, std::move(fd)});
    }
  }
  return found;
}

}  // namespace ckpt
