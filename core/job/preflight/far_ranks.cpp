#include "core/job/preflight/far_ranks.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include "core/os/unix_socket.h"

namespace ckpt {
namespace {

// Launchers tell each rank of NCCL or Gloo its number, how many there are, and where they meet.
bool leads_to_missing_rank(const JobResources& job, const JobSocket& socket) {
  const pid_t pid = socket.pid;
  const auto port = leading_number(variable_of(pid, "MASTER_PORT").value_or(""));
  if (port != socket.near.port && port != socket.far.port) return false;
  std::set<std::string> ranks;
  for (const pid_t one : job.tree) {
    if (const std::optional<std::string> rank = variable_of(one, "RANK")) ranks.insert(*rank);
  }
  return ranks.size() < leading_number(variable_of(pid, "WORLD_SIZE").value_or("")).value_or(0);
}

// vLLM uses Gloo beside NCCL, without those variables. Gloo sets timeouts on sockets that never
// block, where they mean nothing.
bool is_of_gloo(const JobSocket& socket) {
  const UniqueFd copy = copy_descriptor(socket.pid, socket.fd);
  const auto timeout = [&](int name) { return option_of<timeval>(copy.get(), name).tv_sec; };
  if ((socket.flags & O_NONBLOCK) == 0 || timeout(SO_RCVTIMEO) == 0 ||
      timeout(SO_RCVTIMEO) != timeout(SO_SNDTIMEO) ||
      option_of(copy.get(), TCP_NODELAY, 0, IPPROTO_TCP) == 0)
    return false;
  return std::ranges::any_of(memory_map_of(socket.pid), [](const MemoryRegion& region) {
    const std::string name = Path(region.path).filename();
    return name.starts_with("libtorch_cpu.") || name.starts_with("libgloo.");
  });
}

}  // namespace

void check_no_far_ranks(const JobResources& job, Blockers& blockers,
                        const std::vector<NodeLink>& links) {
  std::set<std::uint64_t> kept;
  for (const NodeLink& link : links) kept.insert(link.inode);
  for (const JobSocket& socket : job.sockets.all) {
    if (!socket.has_outer_peer() || kept.contains(socket.inode())) continue;
    if (!is_of_gloo(socket) && !leads_to_missing_rank(job, socket)) continue;
    blockers.add(
        {socket.pid,
         fmt::format("process {} is connected to ranks outside the job, such as at {}, and all "
                     "would fail after a restore",
                     socket.pid, socket.far.address),
         "Start every node with `ckpt run --to SERIES --nodes N --node-rank R`, with no address "
         "translation between them. If all ranks are on this host, save the process that started "
         "them.",
         ErrorId::kSeveralNodes, Blocker::Weight::kDiffers});
    return;
  }
}

}  // namespace ckpt
