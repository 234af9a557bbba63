#include "core/job/preflight/far_ranks.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include "core/os/unix_socket.h"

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

// vLLM uses Gloo beside NCCL, without those variables. Gloo sets timeouts on sockets that never
// block, where they mean nothing.
bool is_of_gloo(const JobSocket* socket) {
  const UniqueFd copy = copy_descriptor(socket->pid, socket->fd);
  const auto timeout = [&](int name) { return option_of<timeval>(copy.get(), name).tv_sec; };
  if ((socket->flags & O_NONBLOCK) == 0 || timeout(SO_RCVTIMEO) == 0 ||
      timeout(SO_RCVTIMEO) != timeout(SO_SNDTIMEO) ||
      option_of(copy.get(), TCP_NODELAY, 0, IPPROTO_TCP) == 0)
    return false;
  return std::ranges::any_of(memory_map_of(socket->pid), [](const MemoryRegion& region) {
    const std::string name = Path(region.path).filename();
    return name.starts_with("libtorch_cpu.") || name.starts_with("libgloo.");
  });
}

}  // namespace

void check_no_far_ranks(const JobResources& job, Blockers& blockers) {
  std::map<pid_t, std::vector<const JobSocket*>> outer;
  for (const JobSocket& socket : job.sockets.all) {
    if (socket.has_outer_peer()) outer[socket.pid].push_back(&socket);
  }
  for (const auto& [pid, sockets] : outer) {
    const auto link = std::ranges::find_if(sockets, is_of_gloo);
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
