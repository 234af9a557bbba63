#include "core/os/lock_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "core/base/error.h"

namespace ckpt {
namespace {

constexpr int kOpenFlags = O_NOFOLLOW | O_NONBLOCK;

// By opening it, since NFS answers stat(2) from its cache.
bool still_names(const Path& path, const UniqueFd& fd) {
  struct stat named {};
  struct stat opened {};
  const UniqueFd again = try_open(path, O_RDONLY | kOpenFlags);
  if (!again && errno != ENOENT && errno != ESTALE) throw os_error("lock " + path.string(), errno);
  return ::fstat(again.get(), &named) == 0 && ::fstat(fd.get(), &opened) == 0 &&
         named.st_ino == opened.st_ino;
}

}  // namespace

std::optional<LockFile> LockFile::try_acquire(const Path& path) {
  for (;;) {
    UniqueFd fd = open_file(path, O_RDWR | O_CREAT | kOpenFlags);
    struct flock whole {
      .l_type = F_WRLCK
    };
    if (::fcntl(fd.get(), F_OFD_SETLK, &whole) != 0) {
      if (errno == EAGAIN || errno == EACCES || errno == ESTALE) return std::nullopt;
      throw os_error("lock " + path.string(), errno);
    }
    // A holder unlinks the file as it leaves, and a lock on an unlinked file excludes nobody.
    if (still_names(path, fd)) return LockFile(path, std::move(fd));
  }
}

bool LockFile::is_held(const Path& path) {
  const UniqueFd fd = try_open(path, O_RDONLY | kOpenFlags);
  struct flock holder {
    .l_type = F_WRLCK
  };
  return fd && ::fcntl(fd.get(), F_OFD_GETLK, &holder) == 0 && holder.l_type != F_UNLCK;
}

LockFile::~LockFile() {
  if (fd_) ::unlink(path_.c_str());
}

}  // namespace ckpt
