#include "tools/ckpt/program.h"

#include <fmt/core.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>

#include "core/os/subprocess.h"
#include "tools/ckpt/supervise.h"
#include "tools/service/service.h"
#include "tools/service/systemd.h"

namespace ckpt {
namespace {

// The job itself, or the first process of its PID namespace.
pid_t our_child_above(pid_t job) {
  const pid_t parent = status_or_blank(job).parent;
  if (parent != 0) return parent == ::getpid() ? job : parent;
  const std::vector<pid_t> tree = process_tree(::getpid());
  return tree.size() > 1 ? tree[1] : job;
}

// With `waits`, this process stays as the job's parent.
int run_restore(const Invocation& invocation, bool waits) {
  invocation.request.validate();  // a mistake in the command line keeps its exit code
  if (waits) ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  const service::Result result = run_and_print(invocation.request, invocation.output);
  if (result.error) return waits ? kOwnFailureAsParent : result.exit_code();
  const pid_t job = result.report.pid.value_or(0);
  tell_systemd(
      (waits ? "" : fmt::format("MAINPID={}\n", job)) +
      (result.after_status.value_or(0) != 0 ? "STATUS=The --after command failed\n" : "READY=1\n"));
  if (!waits) return 0;
  // It came too late for the worker to act on.
  if (result.signal != 0) ::kill(job, result.signal);
  const std::optional<int> status = service::await_child(our_child_above(job));
  return status ? shell_status(*status) : kOwnFailureAsParent;
}

}  // namespace

int run_invocation(const Invocation& invocation) {
  invocation.set_log_level();
  if (invocation.series) return save_series(invocation);
  if (const auto* restore = std::get_if<service::RestoreJob>(&invocation.request.verb))
    return run_restore(invocation, restore->redirections.share_input);
  const service::Result result =
      run_and_print(invocation.request, invocation.output, service::WorkersExit::kLeft);
  if (!invocation.request.is<service::InWorker>()) std::_Exit(result.exit_code());
  return result.exit_code();
}

int run_as_ckpt(std::span<char*> words) {
  if (words.size() > 1 && words[1] == std::string_view("run")) return run_job(words.subspan(2));
  std::string help = "--help";
  if (words.size() > 1 && words[1] == std::string_view("help")) {
    std::rotate(words.begin() + 1, words.begin() + 2, words.end());
    words.back() = help.data();
    return run_as_ckpt(words);
  }
  const std::optional<Invocation> invocation = parse_command_line(words);
  return invocation ? run_invocation(*invocation) : 0;
}

}  // namespace ckpt
