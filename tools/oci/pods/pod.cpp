#include "tools/oci/pods/pod.h"

#include <fmt/chrono.h>
#include <fmt/format.h>

#include <algorithm>
#include <thread>

#include "core/base/log.h"

namespace ckpt {
namespace {

using cluster_api::part_of;

constexpr std::size_t kEventBytesMax = 2 * kKiB;
constexpr std::array kRoles = {std::pair("/spec/containers", Pod::Role::kMain),
                               std::pair("/spec/initContainers", Pod::Role::kInit),
                               std::pair("/spec/ephemeralContainers", Pod::Role::kDebug)};

nlohmann::json container_in(const nlohmann::json& list, const std::string& name) {
  for (const nlohmann::json& container : list) {
    if (container.value("name", "") == name) return container;
  }
  return nullptr;
}

// A label or an annotation is not among these, since it may well choose what the program does.
bool is_own_field(const nlohmann::json& field) {
  return std::ranges::any_of(
      std::array{"metadata.name", "metadata.uid", "spec.nodeName", "status.podIP", "status.podIPs",
                 "status.hostIP", "status.hostIPs"},
      [&](const char* path) { return field == path; });
}

// One that is made from such a variable, by $(NAME), is compared as the pod's author wrote it.
void add_rules(const nlohmann::json& declared, std::map<std::string, std::string>& rules) {
  for (const nlohmann::json& variable : declared) {
    const std::string text = variable.value("value", "");
    const auto is_used = [&](const auto& rule) {
      return text.find("$(" + rule.first + ")") != std::string::npos;
    };
    if (is_own_field(part_of(variable, "/valueFrom/fieldRef/fieldPath"))) {
      rules.try_emplace(variable.at("name"), "");
    } else if (std::ranges::any_of(rules, is_used)) {
      rules.try_emplace(variable.at("name"), text);
    }
  }
}

}  // namespace

std::optional<Pod> Pod::in_bundle(const Path& bundle, const std::string& container_id) {
  std::optional<ContainerSpec> spec = ContainerSpec::in_bundle(bundle);
  if (!spec) return std::nullopt;
  return Pod(bundle, container_id, std::move(*spec));
}

std::string Pod::fact(const char* name) const {
  return spec_.annotation(std::string("io.kubernetes.cri.") + name);
}

std::string Pod::wish(const std::string& name) const {
  return std::string(trimmed(spec_.annotation("ckpt/" + name)));
}

std::string Pod::choice(const std::string& name, const std::array<const char*, 2>& choices) const {
  std::string value = wish(name);
  if (value.empty()) return choices[0];
  if (std::ranges::count(choices, value) > 0) return value;
  throw Error(Outcome::kUsage, fmt::format("the annotation ckpt/{} is \"{}\"", name, value),
              fmt::format("Give {} or {}.", choices[0], choices[1]));
}

bool Pod::look_up(Duration patience) {
  if (!cluster_api::is_set_up()) return false;
  const std::string path = cluster_api::path_of("v1", space(), "pods", fact("sandbox-name"));
  for (const Clock::time_point end = Clock::now() + patience;;
       std::this_thread::sleep_for(std::chrono::seconds(1))) {
    cluster_api::Answer answer = cluster_api::ask(path);
    // A StatefulSet's next pod has the same name.
    if (part_of(answer.body, "/metadata/uid") == fact("sandbox-uid")) {
      object_ = std::move(answer.body);
      return true;
    }
    if (answer.is_good() || answer.is_gone() || Clock::now() >= end) return false;
  }
}

std::string Pod::label(const std::string& name) const {
  const nlohmann::json labels = part_of(object_, "/metadata/labels");
  return labels.contains(name) ? labels[name] : "";
}

std::string Pod::host_address() const {
  return object_.value(nlohmann::json::json_pointer("/status/hostIP"), "");
}

std::string Pod::index() const {
  return label("apps.kubernetes.io/pod-index") + label("batch.kubernetes.io/job-completion-index");
}

std::string Pod::owner() const {
  for (const nlohmann::json& owner : part_of(object_, "/metadata/ownerReferences")) {
    if (!owner.value("controller", false)) continue;
    std::string kinds = owner.value("kind", "") + "s";
    std::ranges::transform(kinds, kinds.begin(), [](unsigned char c) { return std::tolower(c); });
    return cluster_api::path_of(owner.value("apiVersion", ""), space(), kinds,
                                owner.value("name", ""));
  }
  return "";
}

bool Pod::is_replaced_anyway() const {
  const std::string path = owner();
  if (!path.starts_with("/apis/batch/")) return false;
  const cluster_api::Answer job = cluster_api::ask(path);
  return !job.is_gone() && part_of(job.body, "/spec/podReplacementPolicy") != "Failed";
}

Pod::Role Pod::role_of(const std::string& container) const {
  for (const auto& [list, role] : kRoles) {
    if (!container_in(part_of(object_, list), container).is_null()) return role;
  }
  return Role::kNone;
}

bool Pod::is_ready() const {
  const auto has = [this](const char* list, const auto& is_wanted) {
    return std::ranges::any_of(part_of(object_, list), is_wanted);
  };
  // The pod may still count as ready for the container that ran before this one.
  return has("/status/containerStatuses",
             [this](const nlohmann::json& one) {
               return one.value("containerID", "").ends_with(container_id_) &&
                      one.value("ready", false);
             }) &&
         has("/status/conditions", [](const nlohmann::json& one) {
           return one.value("type", "") == "Ready" && one.value("status", "") == "True";
         });
}

std::optional<int> Pod::exit_status() const {
  for (const char* list : {"/status/containerStatuses", "/status/initContainerStatuses"}) {
    for (const nlohmann::json& container : part_of(object_, list)) {
      for (const char* state : {"/state/terminated", "/lastState/terminated"}) {
        const nlohmann::json end = part_of(container, state);
        if (end.is_object() && end.value("containerID", "").ends_with(container_id_))
          return end.value("exitCode", 0);
      }
    }
  }
  return std::nullopt;
}

void Pod::mark_own_variables() {
  std::map<std::string, std::string> rules;
  const std::string named = wish("values");
  for (const std::string_view name : split(named, ", \n")) rules.emplace(name, "");
  for (const auto& [list, role] : kRoles)
    add_rules(part_of(container_in(part_of(object_, list), container_name()), "/env"), rules);
  const Path file = bundle_ / ContainerSpec::kFileName;
  const std::string text = read_text(file).value_or("");
  ContainerSpec present = ContainerSpec::parse(text).value();
  for (const KeyValue& variable : present.environment) {
    if (std::ranges::count(spec_.environment, variable.key, &KeyValue::key) == 0)
      rules[variable.key] = "";
  }
  replace_text(file, present.set_variable_rules(std::move(rules), text));
  spec_ = std::move(present);
}

void Pod::inform(const char* reason, const std::string& message) const {
  post("Normal", reason, message);
}

void Pod::warn(const char* reason, const std::string& message) const {
  post("Warning", reason, message);
}

void Pod::report(const service::Verb& verb, const service::Result& result) const {
  const bool is_save = std::holds_alternative<service::SaveJob>(verb);
  if (result.error && is_save) warn("SaveFailed", in_one_line(*result.error));
  if (result.error || !result.location) return;
  std::string message = fmt::format("{} {} in {:.1f} s.", is_save ? "Saved to" : "Started from",
                                    *result.location, result.seconds);
  for (const PassedOver& one : result.passed_over.value_or(std::vector<PassedOver>()))
    message += fmt::format(" Passed over {}: {}.", one.location, one.error.what());
  for (const Blocker& warning : result.report.warnings)
    message += fmt::format(" Warning: {}.", warning.message);
  inform(is_save ? "Saved" : "Restored", message);
}

void Pod::post(const char* type, const char* reason, const std::string& message) const {
  log::event(fmt::format("{}: {}", reason, message));
  if (!cluster_api::is_set_up()) return;
  const std::string now = fmt::format("{:%FT%TZ}", fmt::gmtime(std::time(nullptr)));
  const std::string name = fact("sandbox-name");
  cluster_api::ask(
      cluster_api::path_of("v1", space(), "events"),
      {{"metadata", {{"name", fmt::format("ckpt.{:x}.{:.8}", wall_time(), container_id_)}}},
       {"involvedObject",
        {{"apiVersion", "v1"},
         {"kind", "Pod"},
         {"namespace", space()},
         {"name", name},
         {"uid", fact("sandbox-uid")},
         {"fieldPath", fmt::format("spec.containers{{{}}}", container_name())}}},
       {"source", {{"component", "ckpt"}}},
       {"type", type},
       {"reason", reason},
       {"message", printable(message).substr(0, kEventBytesMax)},
       {"firstTimestamp", now},
       {"lastTimestamp", now},
       {"count", 1}});
}

std::string in_one_line(const Error& error) {
  std::string line;
  for (const Blocker& cause : error.causes()) {
    line += fmt::format("{}{}{}{}", line.empty() ? "" : " Also, ", cause.message,
                        cause.remedy.empty() ? "" : ". ", cause.remedy);
  }
  return line;
}

}  // namespace ckpt
