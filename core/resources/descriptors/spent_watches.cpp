// One-shot watches of an epoll that have fired. CRIU arms them again for errors and hang-ups.

#include <linux/kcmp.h>
#include <sys/syscall.h>

#include "core/os/epoll_watches.h"
#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace spent_watches {

constexpr std::uint32_t kModes = EPOLLONESHOT | EPOLLET | EPOLLWAKEUP | EPOLLEXCLUSIVE;

// A process may have inherited an epoll, and not the descriptors that it watches.
bool has_watched_file(pid_t pid, const EpollWatch& watch) {
  const kcmp_epoll_slot slot{static_cast<unsigned>(watch.epoll), static_cast<unsigned>(watch.fd),
                             0};
  return ::syscall(SYS_kcmp, pid, pid, KCMP_EPOLL_TFD, watch.fd, &slot) == 0;
}

void describe(const JobResources& resources, Manifest& manifest) {
  for (const OpenFile& file : all_files(resources.descriptors)) {
    if (file.target != kEpollTarget) continue;
    const std::vector<EpollWatch> watches = watches_in(file.fd, file.info);
    std::vector<int> watched;
    for (const EpollWatch& watch : watches) {
      if ((watch.event.events & ~kModes) == 0) watched.push_back(watch.fd);
    }
    std::ranges::sort(watched);
    if (!watched.empty() &&
        std::ranges::all_of(watches, std::bind_front(has_watched_file, file.pid)))
      manifest.spent_watches.push_back({inner_id(file.pid), file.fd, std::move(watched)});
  }
}

// Only firing spends a watch. That takes the other watches' events too, which come again once they
// are added anew.
void spend(const SpentWatches& spent, pid_t pid) {
  const auto read_watches = [&] {
    return watches_in(spent.fd,
                      read_text(proc_path(pid, fmt::format("fdinfo/{}", spent.fd))).value_or(""));
  };
  const auto is_spent = [&](const EpollWatch& watch) {
    return std::ranges::binary_search(spent.watched, watch.fd);
  };
  const std::vector<EpollWatch> watches = read_watches();
  Tracee thread(pid);
  const auto apply = [&](const EpollWatch& watch, int operation) {
    RemoteCaller caller(pid, thread);
    watch.apply(caller, operation);
  };
  std::map<int, EpollWatch> unfired;
  for (EpollWatch watch : watches) {
    if (!is_spent(watch)) continue;
    unfired[watch.fd] = watch;
    watch.event.events |= EPOLLIN | EPOLLOUT;
    apply(watch, EPOLL_CTL_MOD);
  }
  std::vector<epoll_event> fired(watches.size() + 1);
  ::epoll_wait(copy_descriptor(pid, spent.fd).get(), fired.data(), static_cast<int>(fired.size()),
               0);
  for (const EpollWatch& watch : read_watches()) {
    if (is_spent(watch) && (watch.event.events & ~kModes) != 0)
      apply(unfired[watch.fd], EPOLL_CTL_MOD);
  }
  for (const EpollWatch& watch : watches) {
    if (is_spent(watch) || (watch.event.events & (EPOLLONESHOT | EPOLLET)) == 0) continue;
    apply(watch, EPOLL_CTL_DEL);
    apply(watch, EPOLL_CTL_ADD);
  }
}

void finish_restore(const RestoreScope& scope, const BuiltJob& job) {
  for (const SpentWatches& spent : scope.manifest.spent_watches)
    spend(spent, job.pids.at(spent.pid));
}

}  // namespace spent_watches

const Kind kSpentWatches = {.describe = spent_watches::describe,
                            .finish_restore = spent_watches::finish_restore};

}  // namespace ckpt::kinds
