#include "tools/oci/runtime.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/base/log.h"
#include "core/base/scope_exit.h"
#include "core/base/wait.h"
#include "core/container/spec.h"
#include "core/os/subprocess.h"
#include "tools/ckpt/program.h"
#include "tools/oci/criu_stand_in.h"
#include "tools/oci/tenants.h"
#include "tools/oci/tracking.h"

namespace ckpt {
namespace {

using Words = std::vector<std::string>;

[[noreturn]] void become(Words command) {
  std::vector<char*> pointers;
  for (std::string& word : command) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  ::execvp(pointers[0], pointers.data());
  throw os_error("run " + command[0], errno);
}

int run_to_end(const Words& command, std::map<int, int> descriptors) {
  Subprocess process({.command = command, .descriptors = std::move(descriptors)});
  for (;;) {
    if (const std::optional<int> status = process.wait(kPollInterval)) return *status;
  }
}

// runc's command line: its own options, a verb, and the verb's.
struct Call {
  explicit Call(std::span<char*> words) : all(words.begin(), words.end()) {
    const std::string chosen = setting("CKPT_RUNC");
    all[0] = chosen.empty() ? "runc" : chosen;
    const Words with_value = {"--root", "--log", "--log-format", "--criu", "--rootless"};
    while (verb_at < all.size() && all[verb_at].starts_with('-'))
      verb_at += 1 + std::ranges::count(with_value, all[verb_at]);
  }

  std::string verb() const { return verb_at < all.size() ? all[verb_at] : ""; }
  std::string option(const std::string& name) const {
    for (std::size_t i = 1; i + 1 < all.size(); ++i) {
      if (all[i] == name) return all[i + 1];
      if (all[i].starts_with(name + "=")) return all[i].substr(name.size() + 1);
    }
    return "";
  }
  /// The same call, with `words` in the place of the verb.
  Words with(const Words& words) const {
    Words changed = all;
    const auto place = changed.erase(changed.begin() + static_cast<std::ptrdiff_t>(verb_at));
    changed.insert(place, words.begin(), words.end());
    return changed;
  }

  Words all;
  std::size_t verb_at = 1;
};

// The first of `choices` is the default.
std::string choice_of(const ContainerSpec& spec, const char* annotation, const Words& choices) {
  std::string value(trimmed(spec.annotation(annotation)));
  if (value.empty()) return choices[0];
  if (std::ranges::count(choices, value) > 0) return value;
  throw Error(Outcome::kUsage, fmt::format("the annotation {} is \"{}\"", annotation, value),
              fmt::format("Give {} or {}.", choices[0], choices[1]));
}

void restore(const Call& call, const Path& bundle, const ContainerSpec& spec) {
  const Tenant tenant = Tenant::of(spec.annotation(ContainerSpec::kNamespace));
  const std::string location =
      tenant.confine(std::string(trimmed(spec.annotation("ckpt/restore-from"))));
  for (const Path& source : spec.writable_sources) {
    if (!tenant.is_exposed_by(source)) continue;
    throw Error(Outcome::kRefused,
                fmt::format("the pod could write to its snapshots through {}", source.string()),
                "Mount that read-only, or not at all.", ErrorId::kNotPermitted);
  }
  if (!call.option("--console-socket").empty()) {
    throw Error(Outcome::kRefused, "a container with a terminal cannot be restored",
                "Leave `tty: true` out.", ErrorId::kContainerMismatch);
  }
  const Path images = bundle / PodRestore::kDirectory;
  make_private_directory(images);
  const ScopeExit tidy([&] { remove_tree(images); });
  replace_text(images / "descriptors.json", R"(["/dev/null", "/dev/null", "/dev/null"])");
  tenant.export_environment();
  replace_text(images / PodRestore::kLocation, location);
  const Words command =
      call.with({"restore", "--detach", "--image-path", images, "--work-path", images});
  if (run_to_end(command, {{0, 0}, {1, 1}, {2, 2}}) == 0) return;
  const auto result = service::unpack(read_text(images / PodRestore::kResult).value_or(""));
  const std::vector<Blocker> causes =
      result && result->error
          ? result->error->causes()
          : std::vector<Blocker>{{0, "runc failed", "See the pod's log, and containerd's."}};
  // containerd shows one line, so that has them all.
  std::string remedy = causes[0].remedy;
  for (const Blocker& other : std::span(causes).subspan(1))
    remedy += fmt::format(" Also, {}. {}", other.message, other.remedy);
  throw Error(Outcome::kUndone,
              fmt::format("cannot start from {}: {}", location, causes[0].message), remedy,
              causes[0].id);
}

// Returns only if the container has been restored.
void create(const Call& call) {
  const Path bundle =
      std::filesystem::absolute(call.option("--bundle").empty() ? "." : call.option("--bundle"));
  const std::optional<ContainerSpec> spec = ContainerSpec::in_bundle(bundle);
  if (!spec || spec->annotation("io.kubernetes.cri.container-type") == "sandbox") become(call.all);
  const std::string only = spec->annotation("ckpt/container");
  if (!only.empty() && trimmed(only) != spec->annotation("io.kubernetes.cri.container-name"))
    become(call.all);
  if (choice_of(*spec, "ckpt/track", {"false", "true"}) == "true") add_tracker(bundle, *spec);
  const bool may_start_cold = choice_of(*spec, "ckpt/on-failure", {"fail", "cold-start"}) != "fail";
  try {
    if (!trimmed(spec->annotation("ckpt/restore-from")).empty())
      return restore(call, bundle, *spec);
  } catch (const Error& error) {
    if (!may_start_cold) throw;
    // Our standard error is the container's.
    log::note(fmt::format("starting cold: {}. {}", error.what(), error.remedy()));
  }
  become(call.all);
}

// Empty if runc does not know the container.
nlohmann::json state_of(const Call& call) {
  Words command(call.all.begin(), call.all.begin() + static_cast<std::ptrdiff_t>(call.verb_at));
  command.insert(command.end(), {"state", call.all.back()});
  const OutputCapture output;
  run_to_end(command, {{1, output.fd()}});
  nlohmann::json state = nlohmann::json::parse(output.text(), nullptr, false);
  return state.is_object() ? state : nlohmann::json::object();
}

// A restored container runs already.
void start(const Call& call) {
  if (state_of(call).value("status", "created") == "created") become(call.all);
}

void checkpoint(const Call& call) {
  const nlohmann::json state = state_of(call);
  if (state.empty()) {
    throw Error(Outcome::kRefused, "runc does not know the container " + call.all.back(),
                "Check that it is running, and give its ID last.", ErrorId::kNoProcess);
  }
  Tenant::of(
      state.value("annotations", nlohmann::json::object()).value(ContainerSpec::kNamespace, ""))
      .export_environment();
  become(call.all);
}

// `ckpt-runtime save ID LOCATION [OPTION...]`, for `kubectl ckpt`.
int save(std::span<char*> words) {
  const std::string container = words[2];
  const Path bundle = Path("/run/containerd/io.containerd.runtime.v2.task/k8s.io") / container;
  const std::optional<ContainerSpec> spec = ContainerSpec::in_bundle(bundle);
  if (!spec) {
    throw Error(Outcome::kRefused, "containerd runs no container " + container + " on this node",
                "Check that the pod is running.", ErrorId::kNoProcess);
  }
  const Tenant tenant = Tenant::of(spec->annotation(ContainerSpec::kNamespace));
  const std::string to = words[3];
  const bool is_absolute = to.starts_with('/') || to == "-" || to.find("://") != std::string::npos;
  const std::optional<Location> location = parse_location(is_absolute ? to : tenant.confine(to));
  if (!location) {
    throw Error(Outcome::kUsage, fmt::format("\"{}\" is not a location", to),
                "Give a name, a directory, tcp://HOST:PORT/NAME or s3://BUCKET/NAME.");
  }
  const auto pid = number_in(bundle / "init.pid").value_or(0);
  // The dynamic loader reads its variables only as a program starts.
  if (tenant.export_environment()) {
    ::execv(own_program().c_str(), words.data());
    throw os_error("start ckpt with the tenant's variables", errno);
  }
  // The user's own options follow the verb.
  words[2] = words[0];
  words[3] = words[1];
  const std::optional<Invocation> invocation = parse_command_line(
      words.subspan(2), service::SaveJob{{.pid = static_cast<pid_t>(pid)}, {}, *location});
  return invocation ? run_invocation(*invocation) : 0;
}

}  // namespace

int run_as_runtime(std::span<char*> words) {
  const Call call(words);
  if (words.size() >= 4 && words[1] == std::string_view("save")) return save(words);
  // So that runc finds the stand-in for CRIU.
  const Path helpers = own_program().parent_path().parent_path() / "libexec/ckpt/bin";
  ::setenv("PATH", fmt::format("{}:{}", helpers.string(), setting("PATH")).c_str(), 1);
  try {
    if (call.verb() == "create") {
      create(call);
    } else if (call.verb() == "start") {
      start(call);
    } else if (call.verb() == "checkpoint") {
      checkpoint(call);
    } else if (call.verb() == "check-settings" && words.size() == 3) {
      check_node_settings(call.all[2]);
    } else {
      become(call.all);
    }
    return 0;
  } catch (const Error& error) {
    // containerd shows the last such line as the container's reason.
    const nlohmann::json entry = {
        {"level", "error"},
        {"msg", printable(fmt::format("ckpt: {}{}{}", error.what(),
                                      error.remedy().empty() ? "" : ". ", error.remedy()))}};
    if (const UniqueFd file = try_open(call.option("--log"), O_WRONLY | O_APPEND | O_CREAT))
      write_all(file.get(), text_bytes(entry.dump() + "\n"), "the runtime's log");
    throw;
  }
}

}  // namespace ckpt
