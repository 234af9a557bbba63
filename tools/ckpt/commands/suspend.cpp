#include "core/job/verbs/suspend.h"

#include <fmt/core.h>

#include "core/base/log.h"
#include "tools/ckpt/command.h"

namespace ckpt {
namespace {

void run(const Services& services, const Arguments& arguments, Result& result) {
  if (arguments.path && arguments.keep_buffer) {
    throw Error(Outcome::kUsage, "--keep-buffer keeps RAM, and --to uses none",
                "Give only one of them.");
  }
  const auto destination =
      arguments.path ? std::optional(services.places.resolve(*arguments.path)) : std::nullopt;
  suspend(services, {.pid = *arguments.pid,
                     .destination = destination ? &*destination : nullptr,
                     .keep_buffer = arguments.keep_buffer,
                     .compression = arguments.compression,
                     .pause = arguments.pause});
  result.location = arguments.path;
  result.text =
      fmt::format("Suspended process {} to {}: {}\n", *arguments.pid,
                  printable(arguments.path.value_or("RAM").string()), summarize(services));
}

}  // namespace

Command suspend_command() {
  return {
      "suspend",
      "Free a job's GPU; the process lives on",
      "ckpt suspend --pid 4242 --keep-buffer",
      Command::Kind::kTouches,
      {{"--pid", &Arguments::pid, "The job's top process", Parameter::Need::kRequired},
       {"--to", &Arguments::path, "Keep the GPU's state in this directory, not in the job's RAM"},
       {"--keep-buffer", &Arguments::keep_buffer, "Keep the RAM for the next cycle"}},
      run};
}

}  // namespace ckpt
