// RDMA devices, whose state is in the network card.

#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace rdma {

void refuse_if_device(const OpenFile& file, Blockers& blockers) {
  if (!is_rdma_device(file)) return;
  blockers.add({file.pid,
                fmt::format("process {} holds the RDMA device {} (fd {}), and the state of an "
                            "InfiniBand or RoCE card cannot be saved",
                            file.pid, file.target, file.fd),
                "Run the job without RDMA (NCCL_IB_DISABLE=1 and NCCL_NET_PLUGIN=none). Its nodes "
                "then talk over TCP, which has less bandwidth, more latency, and takes CPU time.",
                ErrorId::kUndumpable});
}

void check_descriptor(const SaveCheck& check, const OpenFile& file) {
  refuse_if_device(file, check.blockers);
}

// The network card would go on using the GPU memory that the tracker has given up.
void check_tracked_suspend(pid_t pid, Blockers& blockers) {
  for (const OpenFile& file : open_files_of(pid)) refuse_if_device(file, blockers);
}

}  // namespace rdma

bool is_rdma_device(const OpenFile& file) { return file.target.starts_with("/dev/infiniband/"); }

const Kind kRdma = {.check_descriptor = rdma::check_descriptor,
                    .check_tracked_suspend = rdma::check_tracked_suspend};

}  // namespace ckpt::kinds
