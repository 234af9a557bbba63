#include "core/job/check.h"

#include "tools/ckpt/command.h"

namespace ckpt {
namespace {

void run(const Context& context, const Arguments& arguments, Result& result) {
  CheckRequest request{.pid = arguments.pid,
                       .restore = {{arguments.clone, arguments.network},
                                   {arguments.standard_output, arguments.standard_error},
                                   arguments.pid_file}};
  std::optional<OpenLocation> destination;
  std::optional<OpenLocation> source;
  std::unique_ptr<Peer> target;
  if (arguments.to && arguments.to->kind == Location::Kind::kPeer && arguments.to->name.empty()) {
    target = context.reach_peer(arguments.credentials.applied_to(arguments.to->peer));
    request.target = target.get();
    request.arrival = arrival_of(context, arguments);
  } else if (arguments.to) {
    request.destination = &*destination.emplace(context, *arguments.to, arguments.credentials);
  }
  if (arguments.from)
    request.source = &*source.emplace(context, *arguments.from, arguments.credentials);
  check(context, request);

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
                                 {"--from", &Arguments::from, "A snapshot to be restored"}} +
              restore_parameters(),
          run};
}

}  // namespace ckpt
