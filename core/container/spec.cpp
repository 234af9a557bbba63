#include "core/container/spec.h"

#include <fmt/format.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <nlohmann/json.hpp>

#include "core/base/ranges.h"
#include "core/container/mounts.h"
#include "core/encryption/cipher.h"

namespace ckpt {
namespace {

nlohmann::json at(const nlohmann::json& spec, const char* pointer) {
  const nlohmann::json::json_pointer place(pointer);
  return spec.contains(place) ? spec[place] : nlohmann::json();
}

// Container engines list capabilities, mounts and the like in any order.
nlohmann::json without_order(nlohmann::json json) {
  if (!json.is_structured()) return json;
  for (nlohmann::json& member : json) member = without_order(std::move(member));
  if (json.is_array()) std::sort(json.begin(), json.end());
  return json;
}

bool is_read_only(const nlohmann::json& mount) {
  const nlohmann::json options = at(mount, "/options");
  return std::count(options.begin(), options.end(), "ro") > 0;
}

// Each pod has categories of its own, which follow the fourth colon. A restore gives it those.
std::string without_categories(const std::string& label) {
  std::vector<std::string_view> parts = split(label, ":");
  parts.resize(std::min<std::size_t>(parts.size(), 4));
  return fmt::format("{}", fmt::join(parts, ":"));
}

std::string text_at(const nlohmann::json& spec, const char* pointer) {
  return spec.value(nlohmann::json::json_pointer(pointer), "");
}

std::vector<KeyValue> terms_of(const nlohmann::json& spec) {
  nlohmann::json mounts = nlohmann::json::array();
  for (const nlohmann::json& mount : at(spec, "/mounts")) {
    // A pod chooses where its volumes go, so the place alone does not tell.
    if (!is_of_gpu_driver(mount.at("destination").get<std::string>()) ||
        !is_hosts_gpu_driver(mount.value("source", "")))
      mounts.push_back({{"at", mount.at("destination")}, {"options", at(mount, "/options")}});
  }
  nlohmann::json namespaces = nlohmann::json::array();
  for (const nlohmann::json& one : at(spec, "/linux/namespaces"))
    namespaces.push_back(one.at("type"));
  nlohmann::json devices = nlohmann::json::array();
  for (const nlohmann::json& device : at(spec, "/linux/devices")) {
    const std::string path = device.at("path");
    if (!is_of_gpu_driver(path) && !path.starts_with("/dev/dri/")) devices.push_back(path);
  }
  const std::map<std::string, nlohmann::json> terms = {
      {"image", at(spec, "/annotations/io.kubernetes.cri.image-name")},
      {"command", at(spec, "/process/args").dump()},
      {"working directory", at(spec, "/process/cwd")},
      {"scheduling policy", at(spec, "/process/scheduler")},
      {"I/O priority", at(spec, "/process/ioPriority")},
      {"user", at(spec, "/process/user")},
      {"set of capabilities", at(spec, "/process/capabilities")},
      {"right to gain privileges", at(spec, "/process/noNewPrivileges") == true},
      {"set of limits", at(spec, "/process/rlimits")},
      {"AppArmor profile", at(spec, "/process/apparmorProfile")},
      {"SELinux user, role, type or level",
       without_categories(text_at(spec, "/process/selinuxLabel"))},
      {"seccomp profile", at(spec, "/linux/seccomp").dump()},
      {"right to write to its root", at(spec, "/root/readonly") == true},
      {"set of masked paths", at(spec, "/linux/maskedPaths")},
      {"set of read-only paths", at(spec, "/linux/readonlyPaths")},
      {"set of mounts", mounts},
      {"set of namespaces", namespaces},
      {"set of devices", devices}};
  return transformed(terms, [](const auto& term) {
    return KeyValue{term.first, sha256_of(text_bytes(without_order(term.second).dump()))};
  });
}

ContainerSpec read(const nlohmann::json& json) {
  ContainerSpec spec{.host_name = json.value("hostname", ""), .terms = terms_of(json)};
  spec.root = text_at(json, "/root/path");
  spec.is_root_read_only = at(json, "/root/readonly") == true;
  spec.process_label = text_at(json, "/process/selinuxLabel");
  spec.mount_label = text_at(json, "/linux/mountLabel");
  // A restore runs no others.
  for (const char* stage : {"/hooks/prestart", "/hooks/createRuntime"}) {
    for (const nlohmann::json& hook : at(json, stage)) {
      if (Path(hook.value("path", "")).filename().native().starts_with("nvidia-container-"))
        spec.has_gpu_hook = true;
    }
  }
  if (json.contains("annotations")) json["annotations"].get_to(spec.annotations);
  if (const std::string rules = spec.annotation(ContainerSpec::kVariableRules); !rules.empty())
    nlohmann::json::parse(rules).get_to(spec.variable_rules);
  if (const nlohmann::json score = at(json, "/process/oomScoreAdj"); !score.is_null())
    spec.oom_score = score.get<int>();
  for (const std::string entry : at(json, "/process/env")) {
    const std::size_t equals = entry.find('=');
    if (equals != std::string::npos)
      spec.environment.push_back({entry.substr(0, equals), entry.substr(equals + 1)});
  }
  for (const nlohmann::json& device : at(json, "/linux/devices")) {
    const mode_t type = device.at("type") == "b"   ? S_IFBLK
                        : device.at("type") == "p" ? S_IFIFO
                                                   : S_IFCHR;
    spec.devices.push_back({device.at("path").get<std::string>(),
                            type | (device.value("fileMode", 0666U) & 0777U),
                            makedev(device.value("major", 0U), device.value("minor", 0U)),
                            device.value("uid", 0U), device.value("gid", 0U)});
  }
  for (const nlohmann::json& mount : at(json, "/mounts")) {
    const std::string source = mount.value("source", "");
    if (source.starts_with('/') && !is_read_only(mount)) spec.writable_sources.emplace_back(source);
  }
  return spec;
}

}  // namespace

std::string ContainerSpec::set_variable_rules(std::map<std::string, std::string> rules,
                                              const std::string& text) {
  variable_rules = std::move(rules);
  annotations[kVariableRules] = nlohmann::json(variable_rules).dump();
  nlohmann::json json = nlohmann::json::parse(text);
  json["annotations"] = annotations;
  return json.dump();
}

std::optional<ContainerSpec> ContainerSpec::parse(const std::string& text) {
  try {
    const nlohmann::json json = nlohmann::json::parse(text);
    return json.contains("ociVersion") ? std::optional(read(json)) : std::nullopt;
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  }
}

}  // namespace ckpt
