#pragma once

#include <map>

#include "core/base/file.h"

// The file tenants.json. A slip in it must not pass, since a key that is not found leaves snapshots
// in the clear.
namespace ckpt {

struct TenantSettings {
  static constexpr const char* kOthers = "*";
  static constexpr const char* kKeyVariable = "CKPT_ENCRYPT_KEY";
  static constexpr const char* kCacheVariable = "CKPT_CACHE_SNAPSHOTS";
  /// Stands for the pod's namespace in locations and in the values of variables.
  static constexpr std::string_view kMark = "{namespace}";

  struct Entry {
    std::vector<std::string> locations;
    std::map<std::string, std::string> environment;

    bool is_encrypted() const { return environment.contains(kKeyVariable); }
  };

  /// Refuses `text` if any entry is malformed. The error names `file`, and quotes no variable's
  /// value.
  static TenantSettings parse(std::string_view text, const Path& file);

  /// With kMark replaced. Refuses if the entry for the others would apply without a key, and one
  /// that has a key looks like a misspelling of `name`.
  Entry entry_for(const std::string& name) const;

  std::map<std::string, Entry> entries;
};

bool is_namespace_name(std::string_view name);

}  // namespace ckpt
