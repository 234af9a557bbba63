#include "tools/ckpt/cuda_checkpoint.h"

#include <sys/wait.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdlib>

#include "core/base/log.h"
#include "core/job/verbs/single_step.h"
#include "tools/ckpt/output.h"
#include "tools/service/service.h"

namespace ckpt {

namespace {

GpuMap parse_device_map(const std::string& text) {
  GpuMap map;
  for (const std::string_view pair : split(text, ", ")) {
    const std::vector<std::string_view> sides = split(pair, "=");
    if (sides.size() != 2) throw CLI::ValidationError("--device-map", "it takes OLD=NEW,...");
    map.push_back({std::string(sides[0]), std::string(sides[1])});
  }
  return map;
}

DriverStep parse_step(const std::string& name) {
  return static_cast<DriverStep>(std::ranges::find(kDriverStepNames, name) -
                                 kDriverStepNames.begin());
}

[[noreturn]] void call_for(pid_t pid, service::DriverCall call) {
  call.pid = pid;
  const service::Result result = run_and_print({call}, {.quiet = true});
  static_cast<void>(std::fflush(nullptr));
  std::_Exit(result.error ? 1 : 0);  // a thread may still be blocked in the driver
}

// Steps are taken all at once, since a rank's lock may wait for the others' work. Answers come in
// order.
int call_for_each(const std::vector<pid_t>& pids, const service::DriverCall& call,
                  bool is_question) {
  bool has_failed = false;
  const auto wait_for_all = [&] {
    for (int status = 0; ::wait(&status) > 0;) has_failed |= status != 0;
  };
  static_cast<void>(std::signal(SIGCHLD, SIG_DFL));
  for (const pid_t pid : pids) {
    const pid_t child = ::fork();
    if (child < 0) throw os_error("start a process", errno);
    if (child == 0) call_for(pid, call);
    if (is_question) wait_for_all();
  }
  wait_for_all();
  return has_failed ? 1 : 0;
}

}  // namespace

int run_as_cuda_checkpoint(std::span<char*> words) {
  using enum service::DriverCall::Other;
  service::DriverCall call;
  CLI::App app("ckpt's stand-in for NVIDIA's CUDA checkpoint and restore utility.",
               "cuda-checkpoint");
  app.footer("Example:\n  cuda-checkpoint --toggle --pid 4242");
  CLI::App& operations = *app.add_option_group("Operations")->require_option(1);
  operations.add_flag_callback(
      "--get-state", [&] { call.action = kGetState; },
      "Print running, locked, checkpointed or failed");
  operations
      .add_option_function<std::string>(
          "--action", [&](const std::string& name) { call.action = parse_step(name); },
          "Take one step")
      ->check(CLI::IsMember({"lock", "checkpoint", "restore", "unlock"}));
  operations.add_flag("--toggle")->description("Go from running to checkpointed, or back");
  operations.add_flag_callback(
      "--get-restore-tid", [&] { call.action = kGetThread; },
      "Print the ID of the driver's thread");
  std::vector<pid_t> named;
  app.add_option("-p,--pid", named, "The process; may be repeated")
      ->required()
      ->check(CLI::PositiveNumber);
  app.add_option_function<std::uint32_t>(
      "-t,--timeout",
      [&](std::uint32_t milliseconds) { call.lock_timeout = Duration(milliseconds); },
      "For lock, in milliseconds (default: no limit)");
  app.add_option_function<std::string>(
      "-d,--device-map", [&](const std::string& text) { call.map = parse_device_map(text); },
      "For restore: OLD=NEW,... with the UUID of every GPU that the process could see");
  try {
    app.parse(static_cast<int>(words.size()), words.data());
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 1;
  }

  // CRIU's plugin may name a process by one of its threads.
  std::vector<pid_t> pids;
  for (const pid_t id : named) {
    const auto pid = static_cast<pid_t>(keyed_number(proc_path(id, "status"), "Tgid").value_or(id));
    if (std::ranges::count(pids, pid) == 0) pids.push_back(pid);
  }

  // CRIU's plugin reads both streams as the answer.
  log::set_level(log::Level::kQuiet);
  if (pids.size() == 1) call_for(pids[0], call);
  return call_for_each(pids, call,
                       operations.count("--get-state") + operations.count("--get-restore-tid") > 0);
}

}  // namespace ckpt
