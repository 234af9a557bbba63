#include "core/job/preflight/far_ranks.h"

#include <fmt/core.h>

#include "core/os/epoll_watches.h"

namespace ckpt {
namespace {

// Launchers tell each rank of NCCL or Gloo its number, and how many there are.
bool is_short_of_ranks(const JobResources& job, pid_t pid) {
  if (!variable_of(pid, "RANK")) return false;
  std::set<std::string> ranks;
  for (const pid_t one : job.tree) {
    if (const std::optional<std::string> rank = variable_of(one, "RANK")) ranks.insert(*rank);
  }
  // A launcher that forks its own workers has those variables for whole nodes, if at all.
  return ranks.size() < leading_number(variable_of(pid, "WORLD_SIZE").value_or("")).value_or(0);
}

// Gloo has a thread that waits for its connections alone. vLLM uses it beside NCCL, without those
// variables.
std::set<int> descriptors_of_gloo(pid_t pid) {
  std::set<int> found;
  for (const pid_t thread : threads_of(pid)) {
    const Path task = proc_path(pid, fmt::format("task/{}", thread));
    if (read_text(task / "comm") != "gloo_tcp_loop\n") continue;
    // The number of the call that it waits in, and then the epoll as 0xN.
    const std::vector<std::string> call = lines_of(task / "syscall", " x");
    if (call.size() < 3) continue;
    const auto epoll = static_cast<int>(leading_number(call[2], 16).value_or(0));
    const Path info = proc_path(pid, fmt::format("fdinfo/{}", epoll));
    for (const EpollWatch& watch : watches_in(epoll, read_text(info).value_or("")))
      found.insert(watch.fd);
  }
  return found;
}

}  // namespace

void check_no_far_ranks(const JobResources& job, Blockers& blockers) {
  std::map<pid_t, std::vector<const JobSocket*>> outer;
  for (const JobSocket& socket : job.sockets.all) {
    if (socket.has_outer_peer()) outer[socket.pid].push_back(&socket);
  }
  for (const auto& [pid, sockets] : outer) {
    const std::set<int> of_gloo = descriptors_of_gloo(pid);
    const auto link = std::ranges::find_if(
        sockets, [&](const JobSocket* socket) { return of_gloo.contains(socket->fd); });
    if (link == sockets.end() && !is_short_of_ranks(job, pid)) continue;
    blockers.add(
        {pid,
         fmt::format("process {} is connected to ranks outside the job, such as at {}, and all "
                     "would fail after a restore",
                     pid, (link == sockets.end() ? sockets[0] : *link)->far.address),
         "Start each node with `ckpt run --to SERIES --nodes N --node-rank R`. If all ranks are on "
         "this host, save the process that started them.",
         ErrorId::kSeveralNodes, Blocker::Weight::kDiffers});
    return;
  }
}

}  // namespace ckpt
