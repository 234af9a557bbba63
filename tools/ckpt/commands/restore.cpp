#include <fmt/core.h>

#include "core/base/log.h"
#include "tools/ckpt/command.h"

namespace ckpt {

namespace {

void run(const Context& context, const Arguments& arguments, Result& result) {
  RestoreRequest request = restore_request(arguments);
  request.source = *arguments.from;
  restore(context, request);
  log::note("restored " + summarize(context));
  result.text = fmt::format("{}\n", *context.report.pid);
  result.text_is_commentary = false;
}

}  // namespace

std::vector<Parameter> placement_parameters() {
  return {
      {"--clone", &Arguments::clone,
       "Run beside the original, with its own PIDs, network and /dev/shm"},
      {"--netns", &Arguments::network, "Join this network namespace"},
      {"--gpu", &Arguments::gpus, "The GPUs to use, by number or UUID; one for each that it had"}};
}

std::vector<Parameter> restore_parameters() {
  return placement_parameters() +
         std::vector<Parameter>{
             {"--pidfile", &Arguments::pid_file, "Write the job's PID here once it runs"},
             {"--stdout", &Arguments::standard_output, "Append the job's standard output here"},
             {"--stderr", &Arguments::standard_error, "Append the job's standard error here"}};
}

RestoreRequest restore_request(const Arguments& arguments) {
  return {.placement = {arguments.clone, arguments.network},
          .redirections = {arguments.standard_output, arguments.standard_error, arguments.wait},
          .pid_file = arguments.pid_file};
}

Command restore_command() {
  return {"restore",
          "Start a saved job again, and print its PID",
          "ckpt restore --from /nvme/snap",
          Command::Kind::kTouches,
          std::vector<Parameter>{
              {"--from", &Arguments::from, "The snapshot", Parameter::Need::kRequired},
              {"--wait", &Arguments::wait,
               "Stay in the foreground, forward signals, and exit with the job's status"}} +
              restore_parameters(),
          run};
}

}  // namespace ckpt
