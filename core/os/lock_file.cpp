#include "core/os/lock_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <thread>

#include "core/base/error.h"
#include "core/base/units.h"

namespace ckpt {
namespace {

constexpr int kOpenFlags = O_NOFOLLOW | O_NONBLOCK;
// A holder locks the whole file, and one who only removes it locks the first byte.
constexpr struct flock kOfSweeper = {.l_type = F_WRLCK, .l_len = 1};
constexpr struct flock kOfHolderAlone = {.l_type = F_WRLCK, .l_start = 1};
constexpr std::chrono::seconds kSweeperPatience(5);

// By opening it, since NFS answers stat(2) from its cache.
bool still_names(const Path& path, const UniqueFd& fd) {
  struct stat named {};
  struct stat opened {};
  const UniqueFd again = try_open(path, O_RDONLY | kOpenFlags);
  if (!again && errno != ENOENT && errno != ESTALE) throw os_error("lock " + path.string(), errno);
  return ::fstat(again.get(), &named) == 0 && ::fstat(fd.get(), &opened) == 0 &&
         named.st_ino == opened.st_ino;
}

bool has_holder(const UniqueFd& fd) {
  struct flock holder = kOfHolderAlone;
  return ::fcntl(fd.get(), F_OFD_GETLK, &holder) == 0 && holder.l_type != F_UNLCK;
}

}  // namespace

std::optional<LockFile> LockFile::try_acquire(const Path& path) {
  for (const Clock::time_point end = Clock::now() + kSweeperPatience;;) {
    UniqueFd fd = open_file(path, O_RDWR | O_CREAT | kOpenFlags);
    struct flock whole {
      .l_type = F_WRLCK
    };
    if (::fcntl(fd.get(), F_OFD_SETLK, &whole) != 0) {
      if (errno == ESTALE) return std::nullopt;
      if (errno != EAGAIN && errno != EACCES) throw os_error("lock " + path.string(), errno);
      if (has_holder(fd) || Clock::now() > end) return std::nullopt;
      std::this_thread::sleep_for(Duration(1));
      continue;
    }
    // A holder unlinks the file as it leaves, and a lock on an unlinked file excludes nobody.
    if (still_names(path, fd)) return LockFile(path, std::move(fd));
  }
}

bool LockFile::is_held(const Path& path) {
  const UniqueFd fd = try_open(path, O_RDONLY | kOpenFlags);
  return fd && has_holder(fd);
}

void LockFile::sweep(const Path& path) {
  const UniqueFd fd = try_open(path, O_RDWR | kOpenFlags);
  if (fd && ::fcntl(fd.get(), F_OFD_SETLK, &kOfSweeper) == 0 && still_names(path, fd))
    ::unlink(path.c_str());
}

LockFile::~LockFile() {
  if (fd_) ::unlink(path_.c_str());
}

}  // namespace ckpt
