#include "tools/oci/gpus.h"

#include <algorithm>

#include "core/os/procfs.h"

namespace ckpt {

std::vector<NodeGpu> gpus_with_nodes_in(const ContainerSpec& spec) {
  const Path known = "/proc/driver/nvidia/gpus";
  std::vector<NodeGpu> gpus;
  for (const std::string& name : list_directory(known)) {
    const Path facts = known / name / "information";
    const auto fact = [&](const char* key) {
      return std::string(trimmed(keyed_value(facts, key).value_or("")));
    };
    if (std::ranges::count(spec.devices, Path("/dev/nvidia" + fact("Device Minor")),
                           &DeviceNode::path) > 0)
      gpus.push_back({fact("GPU UUID"), fact("Model")});
  }
  return gpus;
}

}  // namespace ckpt
