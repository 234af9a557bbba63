#include "core/job/signals.h"

#include <sys/wait.h>

#include <algorithm>
#include <csignal>

namespace ckpt {

void signal_all(const std::vector<ProcessId>& processes, int signal) {
  for (const ProcessId& id : processes) send_signal(id, signal);
}

void wait_until_gone(const std::vector<ProcessId>& processes, const std::string& what,
                     const Cancellation& cancellation) {
  const auto are_gone = [&] {
    if (std::none_of(processes.begin(), processes.end(), is_alive)) return true;
    // A thread that we were tracing stays until we reap it, and so does its process.
    for (const ProcessId& id : processes) {
      for (const pid_t thread : threads_of(id.pid)) ::waitpid(thread, nullptr, WNOHANG | __WALL);
    }
    return false;
  };
  poll_until(are_gone, what, cancellation, Duration(1));
}

void end_job(const Context& context, const Journal& journal) {
  std::vector<ProcessId> doomed = journal.processes;
  // Until CRIU has told us of the processes that it builds, they are known only as its children.
  if (journal.state == JobState::kBuilding && is_alive(journal.criu)) {
    for (const pid_t pid : process_tree(journal.criu.pid)) {
      if (const auto status = process_status(pid)) doomed.push_back(status->id);
    }
  }
  signal_all(doomed, SIGKILL);
  // There is nothing left to undo, and an exit code must not say that there was.
  wait_until_gone(doomed, "the job's processes to end", Cancellation());
  context.journals.close(journal, context.storage);
}

void stop_processes(const std::vector<ProcessId>& processes, const std::function<void()>& let_go,
                    const Cancellation& cancellation) {
  signal_all(processes, SIGSTOP);
  let_go();
  for (const ProcessId& id : processes) {
    for (const pid_t thread : threads_of(id.pid)) {
      const auto is_still = [thread] {
        const std::optional<ProcessStatus> status = process_status(thread);
        return !status || status->state == 'T' || status->has_ended();
      };
      poll_until(is_still, "the job to stop", cancellation, Duration(1));
    }
  }
}

}  // namespace ckpt
