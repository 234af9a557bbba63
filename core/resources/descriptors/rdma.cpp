// RDMA devices, whose state is in the network card.

#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace rdma {

void check_descriptor(const SaveCheck& check, pid_t pid, const OpenFile& file) {
  if (const std::optional<Blocker> blocker = rdma_blocker(pid, file)) check.blockers.add(*blocker);
}

}  // namespace rdma

const Kind kRdma = {.check_descriptor = rdma::check_descriptor};

}  // namespace ckpt::kinds

std::optional<ckpt::Blocker> ckpt::rdma_blocker(pid_t pid, const OpenFile& file) {
  if (!file.target.starts_with("/dev/infiniband/")) return std::nullopt;
  return Blocker{pid,
                 fmt::format("process {} holds the RDMA device {} (fd {}), and the state of an "
                             "InfiniBand or RoCE card cannot be saved",
                             pid, file.target, file.fd),
                 "Run the job without RDMA (NCCL_IB_DISABLE=1 and NCCL_NET_PLUGIN=none).",
                 ErrorId::kUndumpable};
}
