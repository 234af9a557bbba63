#include <fmt/core.h>

#include "core/base/log.h"
#include "tools/ckpt/command.h"

namespace ckpt {

namespace {

void run(const Context& context, const Arguments& arguments, Result& result) {
  const bool is_arriving = arguments.arrival.has_value();
  restore(context, *OpenLocation(context, *arguments.from, arguments.credentials),
          {{arguments.clone, arguments.network, is_arriving},
           {arguments.standard_output, arguments.standard_error, arguments.wait, is_arriving},
           arguments.pid_file,
           arguments.arrival.value_or("")});

  log::note("restored " + summarize(context));
  result.text = fmt::format("{}\n", *context.report.pid);
  result.text_is_commentary = false;
}

}  // namespace

std::vector<Parameter> restore_parameters() {
  return {
      {"--clone", &Arguments::clone,
       "Run beside the original, with its own PIDs, network and /dev/shm"},
      {"--netns", &Arguments::network, "Join this network namespace"},
      {"--gpu", &Arguments::gpus, "The GPUs to use, by number or UUID; one for each that it had"},
      {"--pidfile", &Arguments::pid_file, "Write the job's PID here once it runs"},
      {"--stdout", &Arguments::standard_output, "Append the job's standard output here"},
      {"--stderr", &Arguments::standard_error, "Append the job's standard error here"}};
}

Arrival arrival_of(const Context& context, const Arguments& arguments) {
  return {"",
          arguments.clone,
          arguments.network.value_or(""),
          arguments.pid_file.value_or(""),
          arguments.standard_output.value_or(""),
          arguments.standard_error.value_or(""),
          arguments.gpus,
          static_cast<std::uint64_t>(context.settings.wait_for_gpu.count())};
}

Command restore_command() {
  return {"restore",
          "Start a saved job again, and print its PID",
          "ckpt restore --from /nvme/snap",
          Command::Kind::kTouches,
          std::vector<Parameter>{
              {"--from", &Arguments::from, "The snapshot", Parameter::Need::kRequired},
              {"--wait", &Arguments::wait,
               "Stay in the foreground, forward signals, and exit with the job's status"},
              {"--arrival", &Arguments::arrival, "", Parameter::Need::kInternal}} +
              restore_parameters(),
          run};
}

}  // namespace ckpt
