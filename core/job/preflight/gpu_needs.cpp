#include "core/job/preflight/gpu_needs.h"

#include <fmt/core.h>

#include "core/base/log.h"
#include "core/base/ranges.h"
#include "core/format/json_fields.h"
#include "core/os/host.h"

namespace ckpt {
namespace {

constexpr std::string_view kNeedsSuffix = ".gpus";

std::string note_name(ProcessId id) {
  return fmt::format("{}-{}{}", id.pid, id.start_time, kNeedsSuffix);
}

VisibleGpus visible_to(pid_t pid) {
  const std::optional<std::string> listed = variable_of(pid, "CUDA_VISIBLE_DEVICES");
  return listed ? parse_visible_gpus(listed->c_str()) : std::nullopt;
}

}  // namespace

std::uint64_t image_bound_of(const Context& context, pid_t pid) {
  const std::uint64_t image =
      context.privileges.trace ? context.engines.residue_in(pid).image_bytes : 0;
  return image > 0 ? image : resident_memory(pid);
}

void note_gpu_needs(const CudaProcess& process) {
  log::if_fails(log::detail, [&] {
    make_private_directory(state_directory());
    replace_text(state_directory() / note_name(process.id), to_json_value(process.memory).dump());
  });
}

std::optional<std::vector<GpuUse>> noted_gpu_needs(ProcessId id) {
  const std::optional<std::string> text = read_text(state_directory() / note_name(id));
  if (!text) return std::nullopt;
  return parse_as<std::vector<GpuUse>>(*text);
}

void forget_gpu_needs(ProcessId id) {
  for (const std::string& name : list_directory(state_directory())) {
    if (!name.ends_with(kNeedsSuffix)) continue;
    const auto holder = process_status(static_cast<pid_t>(leading_number(name).value_or(0)));
    if (name == note_name(id) || !holder || name != note_name(holder->id))
      remove_tree(state_directory() / name);
  }
}

std::vector<GpuUse> possible_gpu_needs(const Context& context, pid_t pid) {
  const Inventory inventory = context.gpus.inventory();
  std::vector<const Gpu*> gpus = visible_among(inventory, visible_to(pid));
  // Then the process has changed the variable itself.
  if (gpus.empty()) gpus = visible_among(inventory, {});
  const std::uint64_t bound = image_bound_of(context, pid);
  return transformed(gpus, [&](const Gpu* gpu) {
    return GpuUse{gpu->info.uuid, std::min(bound, gpu->info.total_bytes / 100 * 98)};
  });
}

std::vector<GpuUse> least_gpu_needs(const Context& context, pid_t pid, const GpuMap& map) {
  std::vector<GpuUse> needs = moved(possible_gpu_needs(context, pid), map);
  const Inventory inventory = context.gpus.inventory();
  std::erase_if(needs, [&](const GpuUse& need) { return inventory.find(need.uuid) == nullptr; });
  // An image is a little bigger than what the process held.
  for (GpuUse& need : needs) need.bytes = needs.size() == 1 ? need.bytes - need.bytes / 64 : 0;
  if (needs.size() > 1)
    std::erase_if(needs, [&](const GpuUse& need) { return !inventory.shortages({need}).empty(); });
  return needs;
}

}  // namespace ckpt
