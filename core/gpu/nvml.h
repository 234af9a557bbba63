#pragma once

#include "core/gpu/inventory.h"

namespace ckpt {

/// Asks NVML, which unlike CUDA takes no GPU memory to answer. Any thread may call this.
Inventory read_inventory();

}  // namespace ckpt
