#include "tools/ckpt/command.h"

namespace ckpt {
namespace {

void run(const Context& context, const Arguments& arguments, Result& result) {
  check(context,
        {arguments.pid, arguments.to, arguments.from, restore_request(arguments).placement});
  result.text = "No blockers\n";
}

}  // namespace

Command check_command() {
  return {"check",
          "List all that is in the way of a save or a restore; changes nothing",
          "ckpt check --pid 4242 --to /nvme/snap",
          Command::Kind::kLooks,
          std::vector<Parameter>{{"--pid", &Arguments::pid, "A job to be saved"},
                                 {"--to", &Arguments::to, "Where it is to be saved"},
                                 {"--from", &Arguments::from, "A snapshot to be restored"}} +
              placement_parameters(),
          run};
}

}  // namespace ckpt
