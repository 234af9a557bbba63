#include "tools/ckpt/cuda_checkpoint.h"

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <cstdlib>

#include "core/base/log.h"
#include "core/job/single_step.h"
#include "tools/ckpt/execute.h"

namespace ckpt {

namespace {

struct Wish {
  pid_t pid = 0;
  bool get_state = false;
  bool get_thread = false;
  bool toggle = false;
  std::string action;
  std::uint32_t timeout_ms = 0;
  GpuMap map;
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

GpuState state_of(pid_t pid) {
  survey_tree(pid);
  if (const std::optional<GpuState> state = await_answer(Driver::instance().state(pid)))
    return *state;
  throw Error(Outcome::kRefused, fmt::format("process {} does not use CUDA", pid),
              "Give the PID that nvidia-smi shows.");
}

void act(const Context& context, const Wish& wish, const std::string& action) {
  const bool is_undo = action == "restore";
  const GpuState needed = action == "lock" ? GpuState::kRunning
                          : is_undo        ? GpuState::kCheckpointed
                                           : GpuState::kLocked;
  if (const GpuState state = state_of(wish.pid); state != needed) {
    throw Error(Outcome::kRefused,
                fmt::format("cannot {} process {}: it is {}", action, wish.pid, to_string(state)),
                "The actions go in the order lock, checkpoint, restore, unlock.");
  }
  if (action == "lock") await_answer(Driver::instance().lock(wish.pid, Duration(wish.timeout_ms)));
  if (action == "checkpoint") checkpoint_in_place(context, wish.pid);
  if (action == "restore") restore_in_place(context, wish.pid, wish.map);
  if (action == "unlock") unlock_in_place(context, wish.pid);
}

void toggle(const Context& context, const Wish& wish) {
  if (state_of(wish.pid) == GpuState::kCheckpointed) {
    act(context, wish, "restore");
    return act(context, wish, "unlock");
  }
  act(context, wish, "lock");
  try {
    act(context, wish, "checkpoint");
  } catch (const Error&) {
    if (state_of(wish.pid) == GpuState::kLocked) act(context, wish, "unlock");
    throw;
  }
}

std::string carry_out(const Context& context, const Wish& wish) {
  if (wish.get_state) return fmt::format("{}\n", to_string(state_of(wish.pid)));
  if (wish.get_thread)
    return fmt::format("{}\n", await_answer(Driver::instance().driver_thread(wish.pid)));
  wish.toggle ? toggle(context, wish) : act(context, wish, wish.action);
  return "";
}

}  // namespace

int run_as_cuda_checkpoint(std::span<char*> words) {
  Wish wish;
  CLI::App app("ckpt's stand-in for NVIDIA's CUDA checkpoint and restore utility.",
               "cuda-checkpoint");
  app.footer("Example:\n  cuda-checkpoint --toggle --pid 4242");
  CLI::App& operations = *app.add_option_group("Operations")->require_option(1);
  operations.add_flag("--get-state", wish.get_state,
                      "Print running, locked, checkpointed or failed");
  operations.add_option("--action", wish.action, "Take one step")
      ->check(CLI::IsMember({"lock", "checkpoint", "restore", "unlock"}));
  operations.add_flag("--toggle", wish.toggle, "Go from running to checkpointed, or back");
  operations.add_flag("--get-restore-tid", wish.get_thread, "Print the ID of the driver's thread");
  app.add_option("-p,--pid", wish.pid, "The process")->required()->check(CLI::PositiveNumber);
  app.add_option("-t,--timeout", wish.timeout_ms, "For lock, in milliseconds (default: no limit)");
  app.add_option_function<std::string>(
      "-d,--device-map", [&](const std::string& text) { wish.map = parse_device_map(text); },
      "For restore: OLD=NEW,... with the UUID of every GPU that the process could see");
  try {
    app.parse(static_cast<int>(words.size()), words.data());
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 1;
  }

  // CRIU's plugin reads both streams as the answer.
  log::set_level(log::Level::kQuiet);
  ::unsetenv("CUDA_VISIBLE_DEVICES");
  Invocation invocation{.output = {.quiet = true}};
  invocation.command.name = "cuda-checkpoint";
  invocation.command.run = [&](const Context& context, const Arguments& /*arguments*/,
                               Result& result) {
    result.text = carry_out(context, wish);
    result.text_is_commentary = false;
  };
  const Result result = execute(invocation);
  print(result, invocation.output);
  std::_Exit(result.error ? 1 : 0);  // a thread may still be blocked in the driver
}

}  // namespace ckpt
