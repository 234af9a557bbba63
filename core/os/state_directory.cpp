#include "core/os/state_directory.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "core/base/wait.h"

namespace ckpt {
namespace {

constexpr const char* kExtension = ".lock";

Path overridden_or(const char* usual) {
  const std::string chosen = setting("CKPT_STATE_DIR");
  return chosen.empty() ? usual : std::filesystem::absolute(chosen);
}

Path lock_path(const std::string& name) { return state_directory() / (name + kExtension); }

}  // namespace

Path state_directory() { return overridden_or("/run/ckpt"); }
Path cache_directory() { return overridden_or("/var/cache/ckpt"); }

std::optional<HostLock> HostLock::try_acquire(const std::string& name) {
  make_private_directory(state_directory());
  const Path path = lock_path(name);
  for (;;) {
    UniqueFd fd = open_file(path, O_RDWR | O_CREAT | O_NOFOLLOW);
    struct flock whole {
      .l_type = F_WRLCK
    };
    if (::fcntl(fd.get(), F_OFD_SETLK, &whole) != 0) {
      if (errno == EAGAIN || errno == EACCES) return std::nullopt;
      throw os_error("lock " + path.string(), errno);
    }
    // A holder unlinks the file as it leaves, and a lock on an unlinked file excludes nobody.
    struct stat status {};
    if (::fstat(fd.get(), &status) != 0 || status.st_nlink > 0)
      return HostLock(path, std::move(fd));
  }
}

HostLock HostLock::acquire(const std::string& name, std::string subject,
                           const Cancellation& cancellation) {
  for (WaitNotice notice(std::move(subject));; notice.tick()) {
    if (auto lock = try_acquire(name)) return std::move(*lock);
    cancellation.throw_if_requested();
    std::this_thread::sleep_for(kPollInterval);
  }
}

bool HostLock::is_held(const std::string& name) {
  const UniqueFd fd = try_open(lock_path(name), O_RDONLY);
  struct flock holder {
    .l_type = F_WRLCK
  };
  return fd && ::fcntl(fd.get(), F_OFD_GETLK, &holder) == 0 && holder.l_type != F_UNLCK;
}

void HostLock::sweep() {
  for (const Path file : list_directory(state_directory())) {
    if (file.extension() == kExtension && !is_held(file.stem())) try_acquire(file.stem());
  }
}

HostLock::~HostLock() {
  if (fd_) ::unlink(path_.c_str());
}

}  // namespace ckpt
