#include "core/job/halt.h"

#include <sys/wait.h>

#include <algorithm>
#include <csignal>

namespace ckpt {

void wait_until_gone(const std::vector<ProcessId>& processes, const std::string& what) {
  WaitNotice notice(what);
  while (std::any_of(processes.begin(), processes.end(), is_alive)) {
    // A thread that we were tracing stays until we reap it, and so does its process.
    for (const ProcessId& id : processes) {
      for (const pid_t thread : threads_of(id.pid)) ::waitpid(thread, nullptr, WNOHANG | __WALL);
    }
    notice.tick();
    std::this_thread::sleep_for(Duration(1));
  }
}

void end_job(Storage& storage, const Journal& journal) {
  std::vector<ProcessId> doomed = journal.processes;
  if (journal.step == Journal::Step::kBuilding && is_alive(journal.criu)) {
    for (const pid_t pid : process_tree(journal.criu.pid)) {
      if (const auto status = process_status(pid)) doomed.push_back(status->id);
    }
  }
  for (const ProcessId& id : doomed) send_signal(id, SIGKILL);
  wait_until_gone(doomed, "the job's processes to end");
  journal.close(storage);
}

void stop_processes(const std::vector<ProcessId>& processes, const std::function<void()>& let_go) {
  for (const ProcessId& id : processes) send_signal(id, SIGSTOP);
  let_go();
  const auto is_still = [](pid_t thread) {
    const std::optional<ProcessStatus> status = process_status(thread);
    return !status || status->state == 'T' || status->has_ended();
  };
  WaitNotice notice("the job to stop");
  for (const ProcessId& id : processes) {
    for (const pid_t thread : threads_of(id.pid)) {
      for (; !is_still(thread); notice.tick()) {
        throw_if_interrupted();
        std::this_thread::sleep_for(Duration(1));
      }
    }
  }
}

}  // namespace ckpt
