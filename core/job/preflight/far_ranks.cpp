#include "core/job/preflight/far_ranks.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include "core/os/unix_socket.h"

namespace ckpt {
namespace {

// Launchers tell each rank of NCCL or Gloo its number, how many there are, and where they meet.
// On the first node the others' connections end in the launcher, which lacks those variables.
std::set<std::uint64_t> ports_of_missing_ranks(const JobResources& job) {
  std::set<std::string> ranks;
  for (const pid_t pid : job.tree) {
    if (const std::optional<std::string> rank = variable_of(pid, "RANK")) ranks.insert(*rank);
  }
  std::set<std::uint64_t> ports;
  for (const pid_t pid : job.tree) {
    const auto number = [&](const char* name) {
      return leading_number(variable_of(pid, name).value_or("")).value_or(0);
    };
    if (ranks.size() < number("WORLD_SIZE")) ports.insert(number("MASTER_PORT"));
  }
  ports.erase(0);
  return ports;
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
  std::optional<std::set<std::uint64_t>> ports;
  for (const JobSocket& socket : job.sockets.all) {
    if (!socket.has_outer_peer() || kept.contains(socket.inode())) continue;
    if (!ports) ports = ports_of_missing_ranks(job);
    if (!ports->contains(socket.near.port) && !ports->contains(socket.far.port) &&
        !is_of_gloo(socket))
      continue;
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
