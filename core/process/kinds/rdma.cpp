// RDMA devices, whose state is in the network card.

#include "core/process/kinds/table.h"

namespace ckpt::kinds {
namespace {

void check_descriptor(const SaveCheck& check, pid_t pid, const OpenFile& file) {
  if (!file.target.starts_with("/dev/infiniband/")) return;
  check.blockers.add(undumpable(pid, file, "the RDMA device " + file.target,
                                "Run the job without RDMA (NCCL_IB_DISABLE=1)."));
}

}  // namespace

const Kind kRdma = {.check_descriptor = check_descriptor};

}  // namespace ckpt::kinds
