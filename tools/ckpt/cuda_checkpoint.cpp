#include "tools/ckpt/cuda_checkpoint.h"

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <cstdlib>

#include "core/base/log.h"
#include "core/job/verbs/single_step.h"
#include "tools/ckpt/execute.h"

namespace ckpt {

namespace {

struct Request {
  StepOptions options;
  bool get_state = false;
  bool get_thread = false;
  std::optional<DriverStep> step;  // none for --toggle
};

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

std::string carry_out(const Context& context, const Request& request) {
  const pid_t pid = request.options.pid;
  if (request.get_state) return fmt::format("{}\n", to_string(driver_state_of(context, pid)));
  if (request.get_thread)
    return fmt::format("{}\n",
                       await_answer(context.gpus.driver_thread(pid), context.cancellation()));
  request.step ? take_step(context, *request.step, request.options)
               : toggle(context, request.options);
  return "";
}

}  // namespace

int run_as_cuda_checkpoint(std::span<char*> words) {
  Request request;
  CLI::App app("ckpt's stand-in for NVIDIA's CUDA checkpoint and restore utility.",
               "cuda-checkpoint");
  app.footer("Example:\n  cuda-checkpoint --toggle --pid 4242");
  CLI::App& operations = *app.add_option_group("Operations")->require_option(1);
  operations.add_flag("--get-state", request.get_state,
                      "Print running, locked, checkpointed or failed");
  operations
      .add_option_function<std::string>(
          "--action", [&](const std::string& name) { request.step = parse_step(name); },
          "Take one step")
      ->check(CLI::IsMember({"lock", "checkpoint", "restore", "unlock"}));
  operations.add_flag("--toggle")->description("Go from running to checkpointed, or back");
  operations.add_flag("--get-restore-tid", request.get_thread,
                      "Print the ID of the driver's thread");
  app.add_option("-p,--pid", request.options.pid, "The process")
      ->required()
      ->check(CLI::PositiveNumber);
  app.add_option_function<std::uint32_t>(
      "-t,--timeout",
      [&](std::uint32_t milliseconds) { request.options.lock_timeout = Duration(milliseconds); },
      "For lock, in milliseconds (default: no limit)");
  app.add_option_function<std::string>(
      "-d,--device-map",
      [&](const std::string& text) { request.options.map = parse_device_map(text); },
      "For restore: OLD=NEW,... with the UUID of every GPU that the process could see");
  try {
    app.parse(static_cast<int>(words.size()), words.data());
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 1;
  }

  // CRIU's plugin may name a process by one of its threads.
  pid_t& pid = request.options.pid;
  pid = static_cast<pid_t>(keyed_number(proc_path(pid, "status"), "Tgid").value_or(pid));

  // CRIU's plugin reads both streams as the answer.
  log::set_level(log::Level::kQuiet);
  ::unsetenv("CUDA_VISIBLE_DEVICES");
  Invocation invocation{.output = {.quiet = true}};
  invocation.command.name = "cuda-checkpoint";
  invocation.command.run = [&](const Context& context, const Arguments& /*arguments*/,
                               Result& result) {
    result.text = carry_out(context, request);
    result.text_is_commentary = false;
  };
  const Result result = execute(invocation);
  print(result, invocation.output);
  std::_Exit(result.error ? 1 : 0);  // a thread may still be blocked in the driver
}

}  // namespace ckpt
