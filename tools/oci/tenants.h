#pragma once

#include <map>

#include "core/base/file.h"

namespace ckpt {

/// What the node's administrator allows the pods of one namespace. See docs/kubernetes.md.
struct Tenant {
  /// Refuses a file of settings that is malformed. Without the usual file, it has the defaults.
  static Tenant of(const std::string& name);

  /// `location` as the commands take it. A relative one is within the first of `locations`.
  /// Refuses one that is outside them all, in words that tell nothing of what is there.
  std::string confine(const std::string& location) const;
  /// Whether a mount of `source` would let a pod write to one of `locations`.
  bool is_exposed_by(const Path& source) const;
  /// Whether the first location is the default, which no other node sees.
  bool is_bound_to_node() const;
  bool has_key() const;
  /// Gives this process the tenant's keys and credentials. False if it had them already.
  bool export_environment() const;

  std::string name;
  std::vector<std::string> locations;
  std::map<std::string, std::string> environment;
};

/// Where the node has tenants.json, and ckpt's other settings.
Path node_settings_directory();

/// Refuses unless the files in `directory` would do as those of /etc/ckpt.
void check_node_settings(const Path& directory);

}  // namespace ckpt
