#include "tools/oci/runtime.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include "core/base/log.h"
#include "core/os/subprocess.h"
#include "tools/ckpt/program.h"
#include "tools/oci/pods/minder.h"
#include "tools/oci/pods/sweep.h"

namespace ckpt {
namespace {

// The dynamic loader reads its variables only as a program starts, so this may start it again.
Tenant enter_tenant(const std::string& space, std::span<char*> words) {
  Tenant tenant = Tenant::of(space);
  if (!tenant.export_environment()) return tenant;
  ::execv(own_program().c_str(), words.data());
  throw os_error("start ckpt with the tenant's variables", errno);
}

void create(const RuncCall& call, std::span<char*> words) {
  std::optional<Pod> pod = Pod::in_bundle(call.bundle(), call.container());
  if (!pod || pod->is_sandbox()) call.pass_on();
  const std::string only = pod->wish("container");
  if (!only.empty() && only != pod->container_name()) {
    log::set_level(log::Level::kQuiet);  // our standard error is the container's
    if (pod->look_up() && pod->role_of(only) == Pod::Role::kNone)
      pod->warn("UnknownAnnotation", "ckpt/container names none of the pod's containers.");
    call.pass_on();
  }
  // The launch meets a fault in the settings again, and reports it.
  if (uses_snapshots(*pod)) log::if_fails(log::detail, [&] { enter_tenant(pod->space(), words); });
  launch_pod(call, *pod);
}

void checkpoint(const RuncCall& call) {
  const RuncCall::State state = call.state();
  const std::optional<Pod> pod = Pod::in_bundle(state.bundle, call.container());
  if (state.status.empty() || !pod) {
    throw Error(Outcome::kRefused, "runc does not know the container " + call.container(),
                "Check that it is running, and give its ID last.", ErrorId::kNoProcess);
  }
  Tenant::of(pod->space()).export_environment();
  call.pass_on();
}

void stand_in_for_runc(const RuncCall& call, std::span<char*> words) {
  if (call.verb() == "create") return create(call, words);
  if (call.verb() == "checkpoint") return checkpoint(call);
  if (call.verb() == "kill" && give_notice(call)) return;
  // A restored container runs already.
  const std::string status = call.verb() == "start" ? call.state().status : "";
  if (!status.empty() && status != "created") return;
  call.pass_on();
}

// `ckpt-runtime save ID LOCATION [OPTION...]`, for `kubectl ckpt`.
int save(std::span<char*> words) {
  const std::string container = words[2];
  std::optional<Pod> pod;
  for (const Path state : {"/run/containerd", "/run/k3s/containerd"}) {
    if (!pod)
      pod = Pod::in_bundle(state / "io.containerd.runtime.v2.task/k8s.io" / container, container);
  }
  if (!pod) {
    throw Error(Outcome::kRefused, "containerd runs no container " + container + " on this node",
                "Check that the pod is running.", ErrorId::kNoProcess);
  }
  const Tenant tenant = enter_tenant(pod->space(), words);
  const std::string to = words[3];
  const bool is_absolute = to.starts_with('/') || to == "-" || to.find("://") != std::string::npos;
  const std::optional<Location> location = parse_location(is_absolute ? to : tenant.confine(to));
  if (!location) {
    throw Error(Outcome::kUsage, fmt::format("\"{}\" is not a location", to),
                "Give a name, a directory, tcp://HOST:PORT/NAME or s3://BUCKET/NAME.");
  }
  const auto pid = number_in(pod->bundle() / "init.pid").value_or(0);
  // The user's own options follow the verb.
  words[2] = words[0];
  words[3] = words[1];
  const std::optional<Invocation> invocation = parse_command_line(
      words.subspan(2), service::SaveJob{{.pid = static_cast<pid_t>(pid)}, {}, *location});
  if (!invocation) return 0;
  if (invocation->series) return run_invocation(*invocation);
  invocation->set_log_level();
  const service::Result result = run_and_print(invocation->request, invocation->output);
  log::set_level(log::Level::kQuiet);
  pod->report(invocation->request.verb, result);
  return result.exit_code();
}

// `ckpt-runtime list NAMESPACE [--json]`, likewise.
int list(std::span<char*> words) {
  const bool is_json = words.size() == 4 && words[3] == std::string_view("--json");
  if (words.size() > 3 && !is_json)
    throw Error(Outcome::kUsage, "`kubectl ckpt list` has an unknown option", "It takes --json.");
  const Tenant tenant = enter_tenant(words[2], words);
  int status = 0;
  for (const std::string& top : tenant.locations) {
    if (top.starts_with('/')) make_private_directory(top);
    service::Request request{service::List{parse_location(top).value()}};
    request.apply_environment();
    status = std::max(status, run_and_print(request, {is_json}).exit_code());
  }
  return status;
}

// `ckpt-runtime sweep NAMESPACE DURATION`, for the DaemonSet.
int sweep(std::span<char*> words) {
  const std::optional<Duration> age = parse_duration(words[3], std::chrono::years(100));
  if (!age)
    throw Error(Outcome::kUsage, "the sweep's age is not a duration", "Give one such as 7d.");
  sweep_namespace(enter_tenant(words[2], words).name, *age);
  return 0;
}

}  // namespace

int run_as_runtime(std::span<char*> words) {
  const std::string_view verb = words.size() > 1 ? words[1] : "";
  if (verb == "save" && words.size() >= 4) return save(words);
  if (verb == "list" && words.size() >= 3 && words[2][0] != '-') return list(words);
  if (verb == "sweep" && words.size() == 4) return sweep(words);
  if (verb == "check-settings" && words.size() == 3) {
    check_node_settings(words[2]);
    return 0;
  }
  const RuncCall call(words);
  try {
    stand_in_for_runc(call, words);
    return 0;
  } catch (const Error& error) {
    // containerd shows the last such line as the container's reason.
    const nlohmann::json entry = {{"level", "error"},
                                  {"msg", printable("ckpt: " + in_one_line(error))}};
    if (const UniqueFd file = try_open(call.option("--log"), O_WRONLY | O_APPEND | O_CREAT))
      write_all(file.get(), text_bytes(entry.dump() + "\n"), "the runtime's log");
    throw;
  }
}

}  // namespace ckpt
