#include "core/job/capture/trial.h"

#include <sys/wait.h>

#include <csignal>

#include "core/base/scope_exit.h"
#include "core/process/resources.h"

namespace ckpt {
namespace {

void warn_of_no_trial(const Context& context, const std::string& cause) {
  context.blockers().add({0, "the snapshot has had no trial restore: " + cause,
                          "In a container, add --privileged.", "no-trial",
                          Blocker::Weight::kWarns});
}

}  // namespace

void try_restore(const Context& context, CriuDump& dump, const Manifest& manifest,
                 const std::vector<pid_t>& tree, const Path& directory) {
  if (!context.privileges.clock) return warn_of_no_trial(context, "ckpt lacks CAP_SYS_TIME");
  const Clock::time_point start = Clock::now();
  const Path work = directory / "trial";
  const Path scratch = work / "files";
  make_private_directory(work);
  make_private_directory(scratch);
  Namespaces namespaces;
  try {
    namespaces = dump.make_trial_namespaces(tree[0], pids_of(manifest), scratch);
  } catch (const Error& error) {
    return warn_of_no_trial(context, error.what());
  }
  const ScopeExit end_namespaces([init = namespaces.init()] {
    if (init == 0) return;
    ::kill(init, SIGKILL);
    ::waitpid(init, nullptr, 0);
  });
  PidMap pids;
  for (const pid_t pid : tree) pids[inner_id(pid)] = pid;
  const Reattachment attachments(manifest, {.detached = true, .discards_logs = true}, namespaces);
  dump.try_restore({manifest, pids, namespaces, scratch, work, attachments.stand_ins()});
  context.monitor().trace().span(Stage::kCriu, "trial restore", start);
}

}  // namespace ckpt
