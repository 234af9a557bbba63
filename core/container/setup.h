#pragma once

#include <functional>

#include "core/base/blockers.h"
#include "core/container/spec.h"
#include "core/criu/criu.h"

namespace ckpt {

/// What a container's runtime has made ready for it to be restored into.
struct ContainerSetup {
  Path root;
  std::map<std::string, Path> mounts;      ///< The source for each path in the container.
  std::map<std::string, Path> namespaces;  ///< To join, by their names in /proc/PID/ns.
  std::vector<std::string> criu_options;   ///< For its cgroups and security labels.
  std::optional<ContainerSpec> spec;
  bool demands_same_terms = false;
  /// Gets the first process once its namespaces exist, for the runtime's hooks.
  std::function<void(pid_t)> on_namespaces;

  /// Without a runtime: the root and the mounts that it had, on this host.
  static ContainerSetup as_saved(const ContainerInfo& container,
                                 const std::optional<Path>& network);

  /// The one among `namespaces`, if there is one.
  std::optional<Path> network() const {
    return namespaces.contains("net") ? std::optional(namespaces.at("net")) : std::nullopt;
  }
  /// What is to be mounted in the place of one of ContainerInfo::mounts. Empty for one that the
  /// container can do without, and nothing for one that it cannot and that is not here.
  std::optional<Path> source_for(const KeyValue& mount) const;
  /// `criu_options`, and the spec's SELinux labels unless those name others.
  std::vector<std::string> options_for_criu() const;
};

/// Adds what keeps the container from being restored with `setup`.
void check_container_setup(const ContainerInfo& container, const ContainerSetup& setup,
                           Blockers& blockers);

/// Has CRIU rebuild a container in a setup, and gives it the devices and the names of that.
class ContainerBuild {
 public:
  /// Keeps the references. `directory` is private, and must outlast CRIU.
  ContainerBuild(const Manifest& manifest, const ContainerSetup& setup, const Path& directory);

  /// For CRIU to run in.
  const Namespaces& namespaces() const { return namespaces_; }
  /// This must outlive CRIU's work on `subject`.
  void instruct(CriuRestore::Subject& subject);
  /// The container's first process exists, and is stopped.
  void finish(pid_t pid) const;

 private:
  const Manifest& manifest_;
  const ContainerSetup& setup_;
  const Path empty_directory_;
  const Namespaces namespaces_;
  UniqueFd network_;
  UniqueFd null_;
  std::string host_name_;
  std::optional<std::vector<DeviceNode>> nodes_of_hook_;  ///< Once NVIDIA's has run.
};

/// CRIU's name for a container's network namespace. It is runc's too.
inline constexpr const char* kContainerNetwork = "extRootNetNS";

}  // namespace ckpt
