#include "core/gpu/hidden_use.h"

#include <algorithm>

namespace ckpt {

void share_out(const Inventory& inventory, std::vector<CudaProcess>& processes) {
  const auto is_hidden = [&](const CudaProcess& process) {
    return !inventory.names(process.id.pid);
  };
  const auto hidden = static_cast<std::uint64_t>(std::ranges::count_if(processes, is_hidden));
  for (CudaProcess& process : processes) {
    process.memory = inventory.use_of(process.id.pid);
    if (!is_hidden(process)) continue;
    for (GpuUse& use : process.memory) use.bytes = round_up(use.bytes, hidden) / hidden;
  }
}

void narrow_shares(const Inventory& before, const Inventory& after,
                   const std::vector<std::uint64_t>& images, std::vector<CudaProcess>& processes) {
  std::uint64_t total = 0;
  for (std::size_t i = 0; i < processes.size(); ++i)
    total += before.names(processes[i].id.pid) ? 0 : images[i];
  if (total == 0) return;
  const auto is_untouched = [&](const GpuUse& use) {
    const Gpu* now = after.find(use.uuid);
    return now != nullptr && now->free_bytes == before.find(use.uuid)->free_bytes;
  };
  for (std::size_t i = 0; i < processes.size(); ++i) {
    if (before.names(processes[i].id.pid)) continue;
    std::vector<GpuUse>& memory = processes[i].memory = before.use_of(processes[i].id.pid);
    if (!std::ranges::all_of(memory, is_untouched)) std::erase_if(memory, is_untouched);
    const double share = static_cast<double>(images[i]) / static_cast<double>(total);
    for (GpuUse& use : memory)
      use.bytes =
          static_cast<std::uint64_t>(share * static_cast<double>(std::min(use.bytes, total)));
  }
}

}  // namespace ckpt
