#include "core/resources/files/file_times.h"

#include <linux/fiemap.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/statfs.h>
#include <unistd.h>

#include <cerrno>

// Only a store to a clean page changes a file's times, and pages in memory never become clean.
namespace ckpt {
namespace {

// An overlay passes this on to the file system below it, and those in memory do not know it.
bool ask_for_extents(int fd, unsigned flags) {
  fiemap request{.fm_length = 1, .fm_flags = flags};
  return ::ioctl(fd, FS_IOC_FIEMAP, &request) == 0;
}

}  // namespace

bool can_show_writes(int fd) {
  struct statfs where {};
  if (::fstatfs(fd, &where) != 0) return false;
  if (where.f_type == OVERLAYFS_SUPER_MAGIC) return ask_for_extents(fd, 0);
  return where.f_type != TMPFS_MAGIC && where.f_type != RAMFS_MAGIC &&
         where.f_type != HUGETLBFS_MAGIC;
}

// The first way writes the pages without a flush of the drive's cache for each file. A file system
// that cannot be written to has no fdatasync.
bool make_writes_show(int fd) {
  return can_show_writes(fd) && (ask_for_extents(fd, FIEMAP_FLAG_SYNC) || ::fdatasync(fd) == 0 ||
                                 errno == EINVAL || errno == EROFS);
}

}  // namespace ckpt
