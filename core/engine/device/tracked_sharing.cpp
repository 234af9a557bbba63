#include "core/engine/device/tracked_sharing.h"

#include <fmt/core.h>

#include "core/engine/device/tracker_link.h"

namespace ckpt {
namespace {

using tracker::Obstacle;

struct Explanation {
  Obstacle obstacle;
  const char* what;
  const char* remedy;
  ErrorId id = ErrorId::kGpuMemoryShared;
};

constexpr std::array<Explanation, 9> kExplanations = {{
    {Obstacle::kFabricHandle, "GPU memory that is shared by a fabric handle",
     "Run the job with NCCL_MNNVL_ENABLE=0, and without PyTorch's expandable_segments if it shares "
     "tensors."},
    {Obstacle::kMulticast, "multicast GPU memory",
     "Run the job with NCCL_NVLS_ENABLE=0, TORCH_SYMM_MEM_DISABLE_MULTICAST=1 and "
     "VLLM_ALLREDUCE_USE_SYMM_MEM=0."},
    {Obstacle::kDmaBuffer, "GPU memory that it has given to another device, as for InfiniBand",
     "Run the job with NCCL_IB_DISABLE=1 and NCCL_NET_PLUGIN=none."},
    {Obstacle::kDriversHostMemory, "host memory from cuMemCreate that the tracker could not take",
     "Run the job with NCCL_CUMEM_HOST_ENABLE=0. Other code must reserve the address right after "
     "cuMemCreate, on the same thread and with the same size."},
    {Obstacle::kDriversImport, "GPU memory or an event of another process's that is not tracked",
     "Start both processes with one `ckpt run --track`. Share only allocations of 2 MiB or more, "
     "and "
     "none from cudaMallocAsync."},
    {Obstacle::kManagedLeftAlone, "managed memory that the tracker was not asked to take",
     "Start the job with CKPT_MANAGED=all. That memory then stays in RAM, where kernels reach it "
     "more slowly, and its atomics hold only within one GPU.",
     ErrorId::kManagedMemory},
    {Obstacle::kManagedWithoutRam, "managed memory for which the tracker found too little RAM",
     "Give the job more RAM, or start it with CKPT_MANAGED=all, which takes up to seven eighths of "
     "the spare RAM and not half.",
     ErrorId::kManagedMemory},
    {Obstacle::kManagedTooOften, "managed memory beyond the tracker's 16,384 allocations",
     "Have the job make fewer and bigger ones, as a pool does.", ErrorId::kManagedMemory},
    {Obstacle::kManagedUnpinned,
     "managed memory for which the driver would not pin RAM at the same address",
     "Look for the driver's reason in dmesg, or run the job without cudaMallocManaged, as with an "
     "optimiser that is not paged.",
     ErrorId::kManagedMemory},
}};

void add_obstacles(pid_t pid, tracker::Status status, std::vector<Blocker>& blockers) {
  for (const auto& [obstacle, what, remedy, id] : kExplanations) {
    if (status.count_of(obstacle) == 0) continue;
    blockers.push_back({pid,
                        fmt::format("process {} has {}, which could not be restored", pid, what),
                        remedy, id});
  }
}

Blocker outsider(pid_t pid, const tracker::Partner& partner) {
  return {
      pid,
      partner.is_lender != 0
          ? fmt::format("process {} has opened GPU memory of process {}, which has ended or is "
                        "not part of the job",
                        pid, partner.pid)
          : fmt::format("process {} shares GPU memory with process {}, which is not part of the "
                        "job",
                        pid, partner.pid),
      kIncludeAllSharers};
}

}  // namespace

std::set<pid_t> tracked_circle_of(pid_t pid) {
  const auto link_to = [](pid_t one) { return TrackerLink::find({status_or_blank(one).id}); };
  std::set<pid_t> circle;
  for (std::vector<pid_t> unasked = {pid}; !unasked.empty();) {
    const pid_t member = unasked.back();
    unasked.pop_back();
    const std::optional<TrackerLink> link =
        circle.contains(member) ? std::nullopt : link_to(member);
    if (!link) continue;
    circle.insert(member);
    for (const tracker::Partner& partner : link->partners()) {
      const auto is_partner = [&](pid_t other) {
        const std::optional<TrackerLink> theirs = link_to(other);
        return theirs && theirs->status().id == partner.id;
      };
      // In another PID namespace, it has another number.
      const std::vector<pid_t> candidates =
          is_partner(partner.pid) ? std::vector{partner.pid} : all_processes();
      if (const auto found = std::ranges::find_if(candidates, is_partner);
          found != candidates.end())
        unasked.push_back(*found);
    }
  }
  return circle;
}

TrackedSharing tracked_sharing(const std::vector<CudaProcess>& cuda) {
  TrackedSharing found;
  std::vector<TrackerLink> links;
  std::map<pid_t, std::vector<tracker::Partner>> partners;
  for (const CudaProcess& process : cuda) {
    std::optional<TrackerLink> link = TrackerLink::find(process);
    if (!link) continue;
    found.tracked.insert(process.id.pid);
    add_obstacles(process.id.pid, link->status(), found.blockers);
    partners[process.id.pid] = link->partners();
    links.push_back(std::move(*link));
  }
  // After the partners, so that one which has only just begun to share is known.
  std::set<std::uint64_t> ids;
  for (const TrackerLink& link : links) ids.insert(link.status().id);
  for (const auto& [pid, own] : partners) {
    for (const tracker::Partner& partner : own) {
      found.partners.insert(pid);
      if (!ids.contains(partner.id)) found.blockers.push_back(outsider(pid, partner));
    }
  }
  return found;
}

}  // namespace ckpt
