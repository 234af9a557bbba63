#include "core/resources/saved_files/tree.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <climits>

#include "core/base/error.h"
#include "core/format/limits.h"

namespace ckpt {
namespace {

// Empty if it is gone.
UniqueFd open_if_present(const Path& path) {
  UniqueFd fd = try_open_without_links(path, O_RDONLY | O_DIRECTORY);
  if (fd || errno == ENOENT) return fd;
  if (errno != ELOOP) throw os_error("open " + path.string(), errno);
  throw Error(Outcome::kRefused,
              fmt::format("a symbolic link has appeared in the path {}", path.string()),
              "Remove the link. ckpt follows none among a job's files.", ErrorId::kBadPath);
}

void walk_entry(const UniqueFd& parent, const Path& path,
                const std::function<bool(const FoundFile&)>& visit) {
  FoundFile file{path};
  const Path name = path.filename();
  if (::fstatat(parent.get(), name.c_str(), &file.status, AT_SYMLINK_NOFOLLOW) != 0) {
    if (errno == ENOENT) return;
    throw os_error("examine " + file.path, errno);
  }
  const mode_t mode = file.status.st_mode;
  if (S_ISSOCK(mode) || S_ISCHR(mode) || S_ISBLK(mode)) return;
  if (S_ISLNK(mode)) {
    file.target.resize(PATH_MAX);
    file.target.resize(std::max<ssize_t>(
        0, ::readlinkat(parent.get(), name.c_str(), file.target.data(), PATH_MAX)));
    file.target.shrink_to_fit();
  } else {
    file.attributes = attributes_at(path_through(parent.get()) / name, file.path);
  }
  if (!visit(file) || !S_ISDIR(mode)) return;
  const UniqueFd directory = open_if_present(path);
  for (const std::string& entry : list_directory(path_through(directory.get()))) {
    if (!entry.starts_with(kAsidePrefix) && !entry.starts_with(kDraftPrefix))
      walk_entry(directory, path / entry, visit);
  }
}

}  // namespace

void walk_tree(const Path& top, const std::function<bool(const FoundFile&)>& visit) {
  if (const UniqueFd parent = open_if_present(top.parent_path())) walk_entry(parent, top, visit);
}

std::vector<FileRange> ranges_of(int fd, std::uint64_t size, bool skip_holes) {
  std::vector<FileRange> ranges;
  for (std::uint64_t at = 0; at < size;) {
    std::uint64_t end = size;
    const off_t data = skip_holes ? ::lseek(fd, static_cast<off_t>(at), SEEK_DATA) : -1;
    if (data < 0 && skip_holes && errno == ENXIO) break;
    if (const off_t hole = data < 0 ? -1 : ::lseek(fd, data, SEEK_HOLE); hole > data) {
      at = static_cast<std::uint64_t>(data);
      end = std::min(size, static_cast<std::uint64_t>(hole));
    }
    while (at < end) {
      const std::uint64_t length = std::min(end, round_up(at + 1, kChunkBytesMax)) - at;
      ranges.push_back({std::exchange(at, at + length), static_cast<std::uint32_t>(length)});
    }
  }
  return ranges;
}

UniqueFd open_found(const FoundFile& file) {
  constexpr int kFlags = O_RDONLY | O_NONBLOCK | O_NOCTTY;
  UniqueFd fd = try_open_without_links(file.path, kFlags | O_NOATIME);
  if (!fd && errno == EPERM) fd = try_open_without_links(file.path, kFlags);
  if (!fd && errno != ENOENT && errno != ELOOP) throw os_error("open " + file.path, errno);
  const struct stat now = stat_of(fd.get());
  if (now.st_ino != file.status.st_ino || !S_ISREG(now.st_mode)) {
    throw Error(Outcome::kUndone, file.path + " was replaced or deleted while ckpt was reading it",
                "Stop the program outside the job that changes it.", ErrorId::kJobChanged);
  }
  return fd;
}

}  // namespace ckpt
