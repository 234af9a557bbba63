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

/// What ckpt needs of the config.json that a container engine gives a runtime.
struct ContainerSpec {
  static constexpr const char* kFileName = "config.json";
  static constexpr const char* kImageName = "io.kubernetes.cri.image-name";
  static constexpr const char* kNamespace = "io.kubernetes.cri.sandbox-namespace";
  /// The runtime wrapper's annotation for `variable_rules`, as JSON. A pod cannot set it.
  static constexpr const char* kVariableRules = "io.ckpt.variables";

  /// Nothing if `text` is not one.
  static std::optional<ContainerSpec> parse(const std::string& text);
  static std::optional<ContainerSpec> in_bundle(const Path& bundle) {
    return parse(read_text(bundle / kFileName).value_or(""));
  }
  /// runc's bundles and containerd's have it there.
  static std::optional<ContainerSpec> beside_root(const Path& root) {
    return root.empty() ? std::nullopt : in_bundle(root.parent_path());
  }

  std::string annotation(const std::string& name) const {
    return annotations.contains(name) ? annotations.at(name) : "";
  }

  /// Returns `text`, from which this was parsed, with those rules too.
  std::string set_variable_rules(std::map<std::string, std::string> rules, const std::string& text);

  std::map<std::string, std::string> annotations;
  std::vector<KeyValue> environment;
  /// For some variables, the text to compare in the place of the value. If that is empty, none is.
  std::map<std::string, std::string> variable_rules;
  Path root;  ///< Perhaps from the bundle.
  bool is_root_read_only = false;
  std::string host_name;
  std::optional<int> oom_score;  ///< For oom_score_adj.
  std::string process_label;     ///< For SELinux, like the next. Empty without.
  std::string mount_label;
  /// NVIDIA's older hook gives it more devices than these. That works in `root`, of which a runtime
  /// gives CRIU another mount.
  bool has_gpu_hook = false;
  std::vector<DeviceNode> devices;
  std::vector<Path> writable_sources;  ///< Of its mounts from the host.
  /// All that decides what the container runs and what it may do, other than its GPUs. A restored
  /// process has what its original had, so it is within a spec that has the same terms.
  std::vector<KeyValue> terms;
};

}  // namespace ckpt
