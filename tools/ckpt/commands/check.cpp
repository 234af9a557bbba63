#include "core/job/verbs/check.h"

#include "tools/ckpt/command.h"

namespace ckpt {
namespace {

void run(const Services& services, const Arguments& arguments, Result& result) {
  CheckOptions options{.pid = arguments.pid,
                       .engine = arguments.pause.engine,
                       .arrival = arrival_of(arguments),
                       .site = site_of(arguments),
                       .gpus = arguments.gpu_choice(),
                       .files = arguments.files,
                       .trial = !arguments.no_trial};
  std::optional<SnapshotRef> destination;
  if (arguments.to && arguments.to->is_bare_peer()) {
    options.target = services.places.reach(arguments.credentials.applied_to(arguments.to->peer));
  } else if (arguments.to) {
    destination = services.places.resolve(*arguments.to);
  }
  options.destination = destination ? &*destination : nullptr;
  if (arguments.from) {
    use_source(services, arguments, result, [&](const SnapshotRef& source) {
      options.source = &source;
      check(services, options);
    });
  } else {
    check(services, options);
  }
  result.text = "No blockers\n";
}

}  // namespace

Command check_command() {
  return {"check",
          "List all that is in the way of a save, a migration or a restore; changes nothing",
          "ckpt check --pid 4242 --to /nvme/snap",
          Command::Kind::kLooks,
          std::vector<Parameter>{{"--pid", &Arguments::pid, "A job to be saved"},
                                 {"--to", &Arguments::to,
                                  "Where it is to be saved; or tcp://HOST:PORT, to migrate to"},
                                 {"--from", &Arguments::from, "A snapshot to be restored"},
                                 {"--files", &Arguments::files, "As for save"},
                                 {"--no-trial", &Arguments::no_trial,
                                  "The job is to run on, or to be ended without a trial restore"},
                                 {"--restore-files", &Arguments::restore_files, "As for restore"}} +
              restore_parameters(),
          run};
}

}  // namespace ckpt
