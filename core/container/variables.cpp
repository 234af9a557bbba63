#include "core/container/variables.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "core/base/log.h"
#include "core/encryption/cipher.h"

namespace ckpt {
namespace {

using Variables = std::map<std::string, std::string>;

constexpr const char* kHasVariables = "variables";
// Its value for a pod that does not say which variables are its own, or were added for it.
constexpr const char* kUnmarked = "unmarked";
constexpr std::string_view kVariablePrefix = "variable ";

// What the kubelet puts after a Service's name. A port's name or number may follow.
bool is_link_suffix(const std::string& text) {
  return text == "_SERVICE_HOST" || text == "_SERVICE_PORT" || text == "_PORT" ||
         text.starts_with("_SERVICE_PORT_") ||
         (text.starts_with("_PORT_") && text.find_first_of("0123456789") == sizeof "_PORT");
}

// The kubelet adds several for each Service that the namespace has at the time.
bool is_service_link(const std::string& name, const Variables& all) {
  for (auto at = name.find('_'); at != std::string::npos; at = name.find('_', at + 1)) {
    if (!is_link_suffix(name.substr(at))) continue;
    const auto host = all.find(name.substr(0, at) + "_SERVICE_HOST");
    const auto url = all.find(name.substr(0, at) + "_PORT");
    if (host != all.end() && url != all.end() &&
        url->second.find(host->second, url->second.find("://")) != std::string::npos)
      return true;
  }
  return false;
}

struct Comparison {
  explicit Comparison(const ContainerSpec& spec) {
    Variables all;
    for (const KeyValue& variable : spec.environment) all[variable.key] = variable.value;
    for (const auto& [name, text] : spec.variable_rules) {
      all[name] = text;
      if (text.empty()) exempt.insert(name);
    }
    for (const auto& [name, value] : all) {
      if (is_service_link(name, all)) exempt.insert(name);
      if (!exempt.contains(name)) digests[name] = sha256_of(text_bytes(value));
    }
  }

  std::set<std::string> exempt = {"HOSTNAME", "NVIDIA_VISIBLE_DEVICES"};
  Variables digests;
};

}  // namespace

std::vector<KeyValue> variable_terms_of(const ContainerSpec& spec) {
  const bool is_unmarked = spec.annotations.contains(ContainerSpec::kNamespace) &&
                           !spec.annotations.contains(ContainerSpec::kVariableRules);
  std::vector<KeyValue> terms = {{kHasVariables, is_unmarked ? kUnmarked : ""}};
  const Comparison comparison(spec);
  for (const auto& [name, digest] : comparison.digests)
    terms.push_back({std::string(kVariablePrefix) + name, digest});
  return terms;
}

void check_variables(const std::vector<KeyValue>& saved, const ContainerSpec& spec,
                     Blockers& blockers) {
  if (std::ranges::count(saved, kHasVariables, &KeyValue::key) == 0) {
    blockers.add({0, "the snapshot is of an earlier release, so its variables were not compared",
                  "Take a new one if any may have changed.", ErrorId::kContainerMismatch,
                  Blocker::Weight::kWarns});
    return;
  }
  const Comparison now(spec);
  Variables former;
  for (const auto& [key, digest] : saved) {
    if (key.starts_with(kVariablePrefix)) former[key.substr(kVariablePrefix.size())] = digest;
  }
  Variables differing;
  std::ranges::set_symmetric_difference(former, now.digests,
                                        std::inserter(differing, differing.end()));
  const bool is_unmarked = std::ranges::count(saved, KeyValue{kHasVariables, kUnmarked}) > 0;
  for (const auto& [name, digest] : differing) {
    if (now.exempt.contains(name) || (is_unmarked && spec.variable_rules.contains(name))) continue;
    if (is_unmarked && !now.digests.contains(name)) {
      blockers.add({0, fmt::format("the job keeps its variable {}", printable(name)),
                    "If it should not, start a pod anew and take a snapshot of that.",
                    ErrorId::kContainerMismatch, Blocker::Weight::kWarns});
      continue;
    }
    blockers.add(
        {0,
         fmt::format("the snapshot is of a container with another value of the variable {}",
                     printable(name)),
         "Give this one the same, or take a new snapshot. If the program reads it anew "
         "after a restore, name it in the annotation ckpt/values.",
         ErrorId::kContainerMismatch});
  }
}

}  // namespace ckpt
