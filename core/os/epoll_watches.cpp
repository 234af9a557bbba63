#include "core/os/epoll_watches.h"

#include <sys/syscall.h>

#include "core/os/procfs.h"

namespace ckpt {

void EpollWatch::apply(RemoteCaller& caller, int operation) const {
  const auto word = [](int number) { return static_cast<std::uint64_t>(number); };
  const std::array<std::uint32_t, 3> packed = {event.events,
                                               static_cast<std::uint32_t>(event.data.u64),
                                               static_cast<std::uint32_t>(event.data.u64 >> 32U)};
  caller.system_call("change an epoll", SYS_epoll_ctl,
                     {word(epoll), word(operation), word(fd), caller.push(bytes_of(packed))});
}

std::vector<EpollWatch> watches_in(int epoll, std::string_view info) {
  std::vector<EpollWatch> watches;
  for (const std::string_view line : split(info, "\n")) {
    // tfd: FD events: HEX data: HEX ...
    const std::vector<std::string_view> words = split(line, " ");
    if (words.size() < 6 || words[0] != "tfd:") continue;
    const auto number = [&](std::size_t at, int base) {
      return leading_number(words[at], base).value_or(0);
    };
    watches.push_back({epoll,
                       static_cast<int>(number(1, 10)),
                       {static_cast<std::uint32_t>(number(3, 16)), {.u64 = number(5, 16)}}});
  }
  return watches;
}

std::vector<EpollWatch> watches_on(pid_t pid, int fd) {
  std::vector<EpollWatch> found;
  for (const std::string& name : list_directory(proc_path(pid, "fd"))) {
    if (link_target(proc_path(pid, "fd/" + name)).native() != kEpollTarget) continue;
    const std::string info = read_text(proc_path(pid, "fdinfo/" + name)).value_or("");
    for (const EpollWatch& watch : watches_in(std::stoi(name), info)) {
      if (watch.fd == fd) found.push_back(watch);
    }
  }
  return found;
}

bool can_be_watched(int fd) {
  const UniqueFd epoll(::epoll_create1(EPOLL_CLOEXEC));
  epoll_event nothing{};
  return ::epoll_ctl(epoll.get(), EPOLL_CTL_ADD, fd, &nothing) == 0;
}

}  // namespace ckpt
