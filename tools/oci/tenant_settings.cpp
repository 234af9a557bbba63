#include "tools/oci/tenant_settings.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "core/base/log.h"
#include "core/store/location.h"

namespace ckpt {
namespace {

using Entry = TenantSettings::Entry;

constexpr std::array<std::string_view, 9> kOwnVariables = {TenantSettings::kKeyVariable,
                                                           "CKPT_KEY_FILE",
                                                           "CKPT_STATE_DIR",
                                                           "CKPT_CACHE_DIR",
                                                           TenantSettings::kCacheVariable,
                                                           "CKPT_CACHE_SIZE",
                                                           "CKPT_CRIU",
                                                           "CKPT_RUNC",
                                                           "CKPT_NO_TRIAL"};
// Two letters that have changed places are two edits.
constexpr std::size_t kSlipEditsMax = 2;

// What is wrong with the file, which parse() then names.
struct Flaw : std::runtime_error {
  using std::runtime_error::runtime_error;
};

std::size_t edits_between(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replaced = diagonal + (letter == b[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

std::string expanded(std::string text, const std::string& name) {
  for (std::size_t at = 0; (at = text.find(TenantSettings::kMark, at)) != std::string::npos;)
    text.replace(at, TenantSettings::kMark.size(), name);
  return text;
}

nlohmann::json parse_json(std::string_view text) {
  if (text.find('\0') != std::string_view::npos) throw Flaw("it is not UTF-8 text");
  // The library would keep the last of two members with one name.
  std::vector<std::set<std::string>> names;
  const auto refuse_repeats = [&](int depth, nlohmann::json::parse_event_t event,
                                  const nlohmann::json& parsed) {
    constexpr int kDepthMax = 8;
    if (depth > kDepthMax) throw Flaw("it is nested too deeply");
    if (event == nlohmann::json::parse_event_t::object_start) names.emplace_back();
    if (event == nlohmann::json::parse_event_t::object_end) names.pop_back();
    if (event == nlohmann::json::parse_event_t::key &&
        !names.back().insert(parsed.get<std::string>()).second)
      throw Flaw(parsed.dump() + " is given twice");
    return true;
  };
  try {
    return nlohmann::json::parse(text, refuse_repeats);
  } catch (const nlohmann::json::parse_error& error) {
    // The library would quote the text, which may be another tenant's secret.
    const std::string_view before = text.substr(0, minus_or_zero(error.byte, 1));
    const std::string_view rest = text.substr(before.size());
    const char* hint = trimmed(text).empty()                            ? ", since it is empty"
                       : rest.empty()                                   ? ", where it ends too soon"
                       : rest.starts_with('/') || rest.starts_with('#') ? ", which has a comment"
                       : trimmed(before).ends_with(',') && (rest[0] == '}' || rest[0] == ']')
                           ? ", after a trailing comma"
                           : "";
    throw Flaw(
        fmt::format("it is not JSON at line {}{}", std::ranges::count(before, '\n') + 1, hint));
  } catch (const nlohmann::json::out_of_range&) {
    throw Flaw("it has a number that is too big");
  }
}

// Other programs' variables pass, unless they look like one of ours.
bool looks_like_ours(std::string name) {
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::toupper(c); });
  const auto has = [&](const char* part) { return name.find(part) != std::string::npos; };
  return has("CKPT") || has("CRYPT") || (has("KEY") && !name.starts_with("AWS_")) ||
         edits_between(name, TenantSettings::kKeyVariable) <= 2 * kSlipEditsMax;
}

std::string read_variable(const std::string& name, const nlohmann::json& json) {
  if (name.empty() || !is_made_of(name, "_"))
    throw Flaw("the name of a variable has more than letters, digits and _");
  if (!json.is_string() || json.get<std::string>().find('\0') != std::string::npos)
    throw Flaw(name + " is not a string");
  std::string value = json;
  if (std::ranges::count(kOwnVariables, name) > 0) {
    if (name == TenantSettings::kCacheVariable && trimmed(value).empty()) return "";
    if (trimmed(value).empty()) throw Flaw(name + " is blank");
    if (name.find("KEY") != std::string::npos && !trimmed(value).starts_with('/'))
      throw Flaw(name + " is not the absolute path of a file");
  } else if (looks_like_ours(name)) {
    throw Flaw(fmt::format("{} is none of {}", name, fmt::join(kOwnVariables, ", ")));
  }
  return value;
}

std::string read_location(const nlohmann::json& json) {
  if (!json.is_string()) throw Flaw("a location is not a string");
  std::string text = json;
  const std::string example = expanded(text, "name");
  if (example.find_first_of("{}") != std::string::npos)
    throw Flaw(fmt::format("{} has braces other than {}", json.dump(), TenantSettings::kMark));
  if ((!text.starts_with('/') && text.find("://") == std::string::npos) ||
      printable(text) != text || !parse_location(example))
    throw Flaw(json.dump() + " is not an absolute location");
  return text;
}

Entry read_entry(const nlohmann::json& json) {
  if (!json.is_object()) throw Flaw("it is not an object");
  Entry entry;
  for (const auto& [key, value] : json.items()) {
    if (key == "locations") {
      if (!value.is_array()) throw Flaw(R"("locations" is not a list)");
      for (const nlohmann::json& location : value)
        entry.locations.push_back(read_location(location));
    } else if (key == "env") {
      if (!value.is_object()) throw Flaw(R"("env" is not an object)");
      for (const auto& [name, text] : value.items())
        entry.environment[name] = read_variable(name, text);
    } else {
      throw Flaw(nlohmann::json(key).dump() + R"( is neither "locations" nor "env")");
    }
  }
  return entry;
}

}  // namespace

bool is_namespace_name(std::string_view name) {
  constexpr std::size_t kBytesMax = 63;
  return !name.empty() && name.size() <= kBytesMax && name.front() != '-' && name.back() != '-' &&
         name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") == std::string_view::npos;
}

TenantSettings TenantSettings::parse(std::string_view text, const Path& file) {
  TenantSettings settings;
  std::string place;
  try {
    const nlohmann::json json = parse_json(text);
    if (!json.is_object()) throw Flaw("it is not an object");
    for (const auto& [name, entry] : json.items()) {
      place = " at " + nlohmann::json(name).dump();
      if (name != kOthers && !is_namespace_name(name))
        throw Flaw("that is neither * nor the name of a namespace");
      settings.entries[name] = read_entry(entry);
    }
  } catch (const Flaw& flaw) {
    throw Error(
        Outcome::kRefused, fmt::format("{} is malformed{}: {}", file.string(), place, flaw.what()),
        "The node's administrator must correct it; see docs/kubernetes.md.", ErrorId::kBadSetting);
  }
  return settings;
}

Entry TenantSettings::entry_for(const std::string& name) const {
  const auto found = entries.find(entries.contains(name) ? name : kOthers);
  Entry entry = found != entries.end() ? found->second : Entry();
  for (const auto& [other, theirs] : entries) {
    if (entries.contains(name) || entry.is_encrypted() || !theirs.is_encrypted()) continue;
    if (edits_between(name, other) > kSlipEditsMax && !name.starts_with(other) &&
        !other.starts_with(name))
      continue;
    throw Error(
        Outcome::kRefused,
        fmt::format(R"(tenants.json has no key for the namespace "{}", but has one for "{}")", name,
                    other),
        fmt::format(R"(The node's administrator must correct that name, or give "{}" an entry.)",
                    name),
        ErrorId::kBadSetting);
  }
  for (std::string& location : entry.locations) location = expanded(location, name);
  for (auto& [variable, value] : entry.environment) value = expanded(value, name);
  return entry;
}

}  // namespace ckpt
