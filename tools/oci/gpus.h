#pragma once

#include "core/container/spec.h"

namespace ckpt {

struct NodeGpu {
  std::string uuid;
  std::string model;
};

/// The host's GPUs whose device nodes the spec has, as it does with CDI. It does not load the
/// driver.
std::vector<NodeGpu> gpus_with_nodes_in(const ContainerSpec& spec);

}  // namespace ckpt
