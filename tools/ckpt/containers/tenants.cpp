#include "tools/ckpt/containers/tenants.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "core/store/location.h"

namespace ckpt {
namespace {

constexpr const char* kUsualSettings = "/etc/ckpt/tenants.json";
constexpr const char* kDefaults = R"({"*": {"locations": ["/var/lib/ckpt-pods/{namespace}"]}})";
constexpr const char* kSeeSettings =
    "The node's administrator sets these in the file tenants.json.";

std::string expanded(std::string text, const std::string& name) {
  constexpr std::string_view kMark = "{namespace}";
  for (std::size_t at = 0; (at = text.find(kMark, at)) != std::string::npos;)
    text.replace(at, kMark.size(), name);
  return text;
}

}  // namespace

Tenant Tenant::of(const std::string& name) {
  Tenant tenant{name};
  if (name.empty() ||
      name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") != std::string::npos)
    return tenant;
  const std::string chosen = setting("CKPT_TENANTS");
  const Path file = chosen.empty() ? kUsualSettings : chosen;
  const auto malformed = [&](const std::string& problem) {
    return Error(Outcome::kRefused, fmt::format("{} is malformed: {}", file.string(), problem),
                 kSeeSettings, "bad-setting");
  };
  try {
    const std::string text =
        std::filesystem::exists(file) ? read_text(file).value_or("") : kDefaults;
    const auto all = nlohmann::json::parse(text);
    const auto own = all.value(all.contains(name) ? name : "*", nlohmann::json::object());
    for (const std::string& entry : own.value("locations", std::vector<std::string>())) {
      const std::optional<Location> location = parse_location(expanded(entry, name));
      if (!location || (!entry.starts_with('/') && entry.find("://") == std::string::npos))
        throw malformed(fmt::format("\"{}\" is not an absolute location", entry));
      tenant.locations.push_back(location->address());
    }
    for (const auto& [key, value] : own.value("env", tenant.environment))
      tenant.environment[key] = expanded(value, name);
  } catch (const nlohmann::json::parse_error& error) {
    // The library would quote the text, which may be another tenant's secret.
    throw malformed(fmt::format("it is not JSON at byte {}", error.byte));
  } catch (const nlohmann::json::exception& error) {
    throw malformed(error.what());
  }
  return tenant;
}

std::string Tenant::confine(const std::string& location) const {
  // A server has no folders, and a namespace's name has no dot.
  const auto separator_after = [](const std::string& top) {
    return top.starts_with("tcp://") && top.find('/', 6) != std::string::npos ? "." : "/";
  };
  const bool is_relative = !location.starts_with('/') && location.find("://") == std::string::npos;
  const std::optional<Location> parsed = parse_location(
      is_relative && !locations.empty() ? locations[0] + separator_after(locations[0]) + location
                                        : location);
  std::string address = parsed ? parsed->address() : "";
  for (const std::string& top : locations) {
    if (address == top || address.starts_with(top + separator_after(top))) return address;
  }
  throw Error(Outcome::kRefused,
              fmt::format("{} is not among the locations of the namespace \"{}\", which are: {}",
                          location, name, fmt::join(locations, ", ")),
              kSeeSettings, "not-permitted");
}

bool Tenant::is_exposed_by(const Path& source) const {
  const std::string real = parse_path(source).value_or(source);
  return std::ranges::any_of(locations, [&](const std::string& top) {
    return top.starts_with('/') &&
           (real == "/" || lies_within(top, real) || lies_within(real, top));
  });
}

void Tenant::export_environment() const {
  for (const auto& [key, value] : environment) ::setenv(key.c_str(), value.c_str(), 1);
}

}  // namespace ckpt
