#pragma once

#include <string>
#include <vector>

#include "core/gpu/inventory.h"

// Which of this host's GPUs takes the place of which that a job had.
namespace ckpt {

struct GpuMove {
  std::string from;
  std::string to;
};

/// Every GPU that the job could see, used or not, as the driver demands. Empty if none moves.
using GpuMap = std::vector<GpuMove>;

/// What CUDA_VISIBLE_DEVICES lists; nothing if it is not set.
using VisibleGpus = std::optional<std::vector<std::string>>;
VisibleGpus parse_visible_gpus(const char* variable);
std::vector<const Gpu*> visible_among(const Inventory& here, const VisibleGpus& visible);

/// GPUs as users name them: by nvidia-smi's number, or by the start of their UUID.
struct GpuChoice {
  std::vector<std::string> chosen;  ///< One for each GPU that the job uses, in their order.
  VisibleGpus allowed;              ///< Otherwise, those to choose from.
};

/// Leaves the job on its GPUs where they are here and have room, and otherwise takes others of the
/// same model. Refuses if there is no such map.
GpuMap plan_gpu_map(const std::vector<GpuInfo>& saved, const std::vector<GpuUse>& needs,
                    const Inventory& here, const GpuChoice& choice);

/// A difference for the first two GPUs of `needs` that had peer access, and lack it after the move.
std::vector<Blocker> lost_peer_access(const std::vector<GpuInfo>& saved,
                                      const std::vector<GpuUse>& needs, const Inventory& here,
                                      const GpuMap& map);

/// `needs`, on the GPUs that they move to.
std::vector<GpuUse> moved(std::vector<GpuUse> needs, const GpuMap& map);

using Uuid = std::array<std::uint8_t, 16>;
/// From the form that nvidia-smi prints, to the driver's.
Uuid parse_uuid(const std::string& text);

}  // namespace ckpt
