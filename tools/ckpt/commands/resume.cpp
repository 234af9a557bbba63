#include "core/job/verbs/resume.h"

#include <fmt/core.h>

#include "tools/ckpt/command.h"

namespace ckpt {
namespace {

void run(const Services& services, const Arguments& arguments, Result& result) {
  resume(services, {.pid = *arguments.pid,
                    .from = arguments.path,
                    .gpus = arguments.gpu_choice(),
                    .wait_for_gpu = arguments.pause.wait_for_gpu});
  result.text = fmt::format("Resumed process {} {}\n", *arguments.pid, summarize(services));
}

}  // namespace

Command resume_command() {
  return {
      "resume",
      "Give a suspended job its GPU back",
      "ckpt resume --pid 4242 --wait-gpu 30s",
      Command::Kind::kTouches,
      {{"--pid", &Arguments::pid, "The job's top process", Parameter::Need::kRequired},
       {"--from", &Arguments::path, "Where the directory of `suspend --to` is, if it has moved"},
       {"--gpu", &Arguments::gpus,
        "Other GPUs to use, by number or UUID; one for each that it had"}},
      run};
}

}  // namespace ckpt
