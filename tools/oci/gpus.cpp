#include "tools/oci/gpus.h"

#include <algorithm>

#include "core/os/procfs.h"

namespace ckpt {

std::vector<NodeGpu> node_gpus(const ContainerSpec& spec) {
  const Path known = "/proc/driver/nvidia/gpus";
  std::vector<NodeGpu> gpus;
  for (const std::string& name : list_directory(known)) {
    const Path facts = known / name / "information";
    const auto fact = [&](const char* key) {
      return std::string(trimmed(keyed_value(facts, key).value_or("")));
    };
    const Path node = "/dev/nvidia" + fact("Device Minor");
    gpus.push_back({fact("GPU UUID"), fact("Model"),
                    std::ranges::count(spec.devices, node, &DeviceNode::path) > 0});
  }
  return gpus;
}

}  // namespace ckpt
