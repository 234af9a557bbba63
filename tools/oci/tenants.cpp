#include "tools/oci/tenants.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

#include "core/base/log.h"
#include "core/encryption/key.h"
#include "core/os/state_directory.h"
#include "core/store/location.h"
#include "tools/oci/tenant_settings.h"

namespace ckpt {
namespace {

constexpr const char* kSettingsDirectory = "/etc/ckpt";
constexpr const char* kFileName = "tenants.json";
constexpr const char* kNodesOwn = "/var/lib/ckpt-pods/";

TenantSettings settings_in(const Path& file) {
  const std::optional<std::string> text = read_text(file);
  if (!text) throw os_error("read " + file.string(), errno).as(Outcome::kRefused);
  return TenantSettings::parse(*text, file);
}

TenantSettings settings_of_node() {
  if (const Path chosen = setting("CKPT_TENANTS"); !chosen.empty()) return settings_in(chosen);
  const Path usual = Path(kSettingsDirectory) / kFileName;
  if (exists(std::filesystem::symlink_status(usual))) return settings_in(usual);
  return TenantSettings::parse(
      fmt::format(R"({{"*": {{"locations": ["{}{{namespace}}"]}}}})", kNodesOwn), usual);
}

// A server has no folders, and a namespace's name has no dot.
const char* separator_after(const std::string& top) {
  return top.starts_with("tcp://") && top.find('/', 6) != std::string::npos ? "." : "/";
}

// The address is handed on as text and parsed again, and must then mean the same.
bool is_unambiguous(const Location& location) {
  const std::string address = location.address();
  if (printable(address) != address || trimmed(address) != address) return false;
  if (location.kind == Location::Kind::kPeer) return location.name.find('/') == std::string::npos;
  if (location.kind == Location::Kind::kBucket) return address.find('\\') == std::string::npos;
  // A link that is left leads nowhere now, and could lead anywhere in a moment.
  for (Path part = location.directory; part.has_filename(); part = part.parent_path()) {
    if (S_ISLNK(lstat_of(part).st_mode)) return false;
  }
  return true;
}

// Where the links among a snapshot's files lead, or among those of a series.
std::vector<std::string> links_below(const Path& directory) {
  std::vector<std::string> targets;
  std::error_code gone;
  for (const std::string& name : list_directory(directory)) {
    const Path path = directory / name;
    if (std::filesystem::is_symlink(path, gone)) {
      targets.push_back(std::filesystem::canonical(path, gone));
    } else {
      std::ranges::move(links_below(path), std::back_inserter(targets));
    }
  }
  return targets;
}

}  // namespace

Tenant Tenant::of(const std::string& name) {
  if (!is_namespace_name(name)) return {name};
  const TenantSettings::Entry entry = settings_of_node().entry_for(name);
  Tenant tenant{name, {}, entry.environment};
  tenant.environment.try_emplace(TenantSettings::kCacheVariable,
                                 host_cache_directory() / "pods" / name);
  for (const std::string& text : entry.locations) {
    if (const auto location = parse_location(text)) tenant.locations.push_back(location->address());
  }
  return tenant;
}

bool Tenant::is_bound_to_node() const {
  return !locations.empty() && locations[0].starts_with(kNodesOwn);
}

std::string Tenant::confine(const std::string& location) const {
  const auto is_own = [this](const std::string& address) {
    return std::ranges::any_of(locations, [&](const std::string& top) {
      return address == top || address.starts_with(top + separator_after(top));
    });
  };
  const bool is_relative = !location.starts_with('/') && location.find("://") == std::string::npos;
  const std::optional<Location> parsed = parse_location(
      is_relative && !locations.empty() ? locations[0] + separator_after(locations[0]) + location
                                        : location);
  if (parsed && is_own(parsed->address()) && is_unambiguous(*parsed) &&
      std::ranges::all_of(links_below(parsed->directory), is_own))
    return parsed->address();
  throw Error(Outcome::kRefused,
              fmt::format("{} is not among the locations of the namespace \"{}\", which are: {}",
                          printable(location), name, fmt::join(locations, ", ")),
              "The node's administrator sets these in the file tenants.json.",
              ErrorId::kNotPermitted);
}

bool Tenant::has_key() const { return environment.contains(TenantSettings::kKeyVariable); }

bool Tenant::is_exposed_by(const Path& source) const {
  const std::string real = parse_path(source).value_or(source);
  std::vector<std::string> places = locations;
  if (const auto cache = environment.find(TenantSettings::kCacheVariable);
      cache != environment.end())
    places.push_back(parse_path(cache->second).value_or(""));
  return std::ranges::any_of(places, [&](const std::string& top) {
    return top.starts_with('/') &&
           (real == "/" || lies_within(top, real) || lies_within(real, top));
  });
}

bool Tenant::export_environment() const {
  bool has_changed = false;
  for (const auto& [key, value] : environment) {
    const char* former = std::getenv(key.c_str());
    if (former == nullptr || former != std::string_view(value.c_str()))
      has_changed |= ::setenv(key.c_str(), value.c_str(), 1) == 0;
  }
  return has_changed;
}

Path node_settings_directory() {
  const Path chosen = setting("CKPT_TENANTS");
  return chosen.empty() ? kSettingsDirectory : chosen.parent_path();
}

void check_node_settings(const Path& directory) {
  for (const auto& [name, entry] : settings_in(directory / kFileName).entries) {
    if (!entry.is_encrypted()) continue;
    const Path key = trimmed(entry.environment.at(TenantSettings::kKeyVariable));
    if (key.native().find(TenantSettings::kMark) != std::string::npos) continue;
    const Path given = directory / key.filename();
    key_in(key.parent_path() == kSettingsDirectory && exists(given) ? given : key);
  }
}

}  // namespace ckpt
