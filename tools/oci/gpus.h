#pragma once

#include "core/container/spec.h"

namespace ckpt {

struct NodeGpu {
  std::string uuid;
  std::string model;
  bool is_in_spec = false;  ///< By its device node, as with CDI.
};

/// All the host's. It does not load the driver.
std::vector<NodeGpu> node_gpus(const ContainerSpec& spec);

}  // namespace ckpt
