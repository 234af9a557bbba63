#pragma once

#include <sys/epoll.h>

#include "core/os/remote_call.h"

namespace ckpt {

/// One descriptor in an epoll of another process.
struct EpollWatch {
  int epoll = 0;
  int fd = 0;
  epoll_event event{};

  /// Has that process call epoll_ctl(2) for it. Throws if that fails.
  void apply(RemoteCaller& caller, int operation) const;
};

inline constexpr std::string_view kEpollTarget = "anon_inode:[eventpoll]";

/// `info` is the entry of `epoll` in /proc/PID/fdinfo.
std::vector<EpollWatch> watches_in(int epoll, std::string_view info);
/// In all the epolls of the process.
std::vector<EpollWatch> watches_on(pid_t pid, int fd);

/// An epoll refuses plain files and /dev/null.
bool can_be_watched(int fd);

}  // namespace ckpt
