#include "core/os/output_file.h"

#include <fcntl.h>

#include <cerrno>

#include "core/base/wait.h"

namespace ckpt {

UniqueFd open_output(const Path& path, int flags) {
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(5);
  for (;; std::this_thread::sleep_for(kPollInterval)) {
    UniqueFd fd(
        ::open(path.c_str(), flags | O_WRONLY | O_CREAT | O_NONBLOCK | O_CLOEXEC | O_NOCTTY, 0666));
    if (fd && ::fcntl(fd.get(), F_SETFL, flags) == 0) return fd;
    const int cause = errno;
    const bool lacks_reader = cause == ENXIO && S_ISFIFO(stat_of(path).st_mode);
    if (!lacks_reader && cause != EWOULDBLOCK)
      throw os_error("write " + path.string(), cause).as(Outcome::kRefused);
    if (Clock::now() < deadline) continue;
    throw Error(Outcome::kRefused,
                path.string() + (lacks_reader ? " is a FIFO that nothing reads"
                                              : " is leased to another process"),
                lacks_reader ? "Start its reader first, or give another path."
                             : "End that process, or give another path.",
                ErrorId::kBadPath);
  }
}

}  // namespace ckpt
