#pragma once

#include <sys/types.h>

#include <map>

#include "core/base/file.h"
#include "core/format/manifest.h"

namespace ckpt {

struct DeviceNode {
  Path path;
  mode_t mode = 0;  ///< With its type.
  dev_t number = 0;
  uid_t owner = 0;
  gid_t group = 0;
};

/// What ckpt needs of the config.json that an engine gives a runtime.
struct ContainerSpec {
  static constexpr const char* kFileName = "config.json";

  /// Nothing if `text` is not one.
  static std::optional<ContainerSpec> parse(const std::string& text);
  static std::optional<ContainerSpec> in_bundle(const Path& bundle) {
    return parse(read_text(bundle / kFileName).value_or(""));
  }

  std::string annotation(const std::string& name) const {
    return annotations.contains(name) ? annotations.at(name) : "";
  }

  std::map<std::string, std::string> annotations;
  std::vector<KeyValue> environment;
  std::string host_name;
  std::vector<DeviceNode> devices;
  std::vector<Path> writable_sources;  ///< Of its mounts from the host.
  /// All that decides what the container runs and what it may do, other than its GPUs. A restored
  /// process has what its original had, so it is within a spec that has the same terms.
  std::vector<KeyValue> terms;
};

}  // namespace ckpt
