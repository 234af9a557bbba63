#include "core/job/verbs/migrate.h"

#include <fmt/core.h>

#include "tools/ckpt/command.h"

namespace ckpt {

namespace {

void run(const Services& services, const Arguments& arguments, Result& result) {
  if (!arguments.to->is_bare_peer()) {
    throw Error(Outcome::kUsage, "a job migrates to a node, and not to a snapshot",
                "Give --to tcp://HOST:PORT.");
  }
  migrate(services, {.pid = *arguments.pid,
                     .target = arguments.credentials.applied_to(arguments.to->peer),
                     .arrival = arrival_of(arguments),
                     .precopy = arguments.precopy,
                     .compression = arguments.compression,
                     .spool = arguments.spool,
                     .pause = arguments.pause});
  result.text = fmt::format("Moved process {} to {}, where it is process {}: {}\n", *arguments.pid,
                            *services.report.peer, *services.report.pid, summarize(services));
}

}  // namespace

Command migrate_command() {
  return {"migrate",
          "Move a running job to a node that runs `ckpt serve --allow-restore`",
          "ckpt migrate --pid 4242 --to tcp://node2:7070 --key-file /etc/ckpt/key",
          Command::Kind::kTouches,
          std::vector<Parameter>{
              {"--pid", &Arguments::pid, "The job's top process", Parameter::Need::kRequired},
              {"--to", &Arguments::to, "tcp://HOST:PORT", Parameter::Need::kRequired},
              {"--precopy", &Arguments::precopy,
               "Send the job's memory while it runs, and pause for what has changed"}} +
              restore_parameters(),
          run};
}

}  // namespace ckpt
