#include "core/job/journal/signals.h"

#include <fmt/core.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>

#include "core/base/log.h"
#include "core/os/freezer.h"
#include "core/os/remote_call.h"

namespace ckpt {
namespace {

void have_reaped(pid_t parent, std::size_t children) {
  Tracee thread(parent);
  std::uint64_t all_signals = ~std::uint64_t{0};
  thread.request(PTRACE_SETSIGMASK, sizeof all_signals, &all_signals);
  RemoteCaller caller(parent, thread);
  // Should we die within a call, the thread goes back to the stop that its process is in.
  for (std::size_t i = 0; i < children; ++i)
    caller.system_call("reap a child", SYS_wait4, {~std::uint64_t{0}, 0, WNOHANG | __WALL, 0});
}

// Version 1 of the freezer shows a stopped thread as D.
bool is_still(pid_t thread, std::string_view states = "T") {
  const std::optional<ProcessStatus> status = process_status(thread);
  return !status || status->has_ended() || states.find(status->state) != std::string_view::npos;
}

Error continued_by_another(pid_t pid) {
  return {Outcome::kUndone,
          fmt::format("something sent SIGCONT to process {} while ckpt was stopping it", pid),
          "Run the command again.", ErrorId::kJobChanged};
}

}  // namespace

void signal_all(const std::vector<ProcessId>& processes, int signal) {
  for (const ProcessId& id : processes) send_signal(id, signal);
}

void continue_job(const Journal& journal) {
  for (const ProcessId& id : journal.processes) {
    if (std::ranges::count(journal.stopped, id) == 0) send_signal(id, SIGCONT);
  }
  for (const Path& freezer : journal.freezers) thaw(freezer);
}

void wait_until_gone(const std::vector<ProcessId>& processes, const std::string& what,
                     const Cancellation& cancellation) {
  const auto are_gone = [&] {
    if (std::ranges::none_of(processes, is_alive)) return true;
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
  // In version 1 of cgroups, a frozen process does not even die.
  for (const Path& freezer : journal.freezers) thaw(freezer);
  context.journals.end_unnamed_processes(journal);
  // There is nothing left to undo, and an exit code must not say that there was.
  wait_until_gone(doomed, "the job's processes to end", Cancellation());
  context.journals.close(journal, context.drafts);
}

void end_descendants(const std::vector<ProcessId>& processes) noexcept {
  log::if_fails(log::detail, [&] {
    // Parents come before their children, so each level is known by the time it is needed.
    std::map<pid_t, std::size_t> depths;
    std::map<std::size_t, std::vector<ProcessStatus>, std::greater<>> levels;
    for (const ProcessId& id : processes) {
      const std::optional<ProcessStatus> status = process_status(id.pid);
      if (!status || status->id != id) continue;
      depths[id.pid] = depths.contains(status->parent) ? depths[status->parent] + 1 : 0;
      if (depths[id.pid] > 0) levels[depths[id.pid]].push_back(*status);
    }
    for (const auto& [depth, level] : levels) {
      std::vector<ProcessId> doomed;
      std::map<pid_t, std::size_t> children;
      for (const ProcessStatus& status : level) {
        doomed.push_back(status.id);
        ++children[status.parent];
      }
      signal_all(doomed, SIGKILL);
      wait_until_gone(doomed, "the job's processes to end", Cancellation());
      for (const auto& [parent, count] : children) have_reaped(parent, count);
    }
  });
}

void stop_processes(const std::vector<ProcessId>& processes, const std::function<void()>& let_go,
                    const Cancellation& cancellation) {
  signal_all(processes, SIGSTOP);
  let_go();
  // The threads have nothing to do but stop.
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(10);
  for (const ProcessId& id : processes) {
    for (const pid_t thread : threads_of(id.pid)) {
      poll_until([&] { return is_still(thread) || Clock::now() > deadline; }, "the job to stop",
                 cancellation, Duration(1));
      if (!is_still(thread)) throw continued_by_another(id.pid);
    }
  }
}

void freeze_job(const Context& context, Journal& journal) {
  for (const ProcessId& id : journal.processes) {
    const std::optional<Path> freezer =
        freezer_for(id.pid, std::to_string(journal.root) + "-" + journal.id);
    if (!freezer || !is_viable(id)) continue;
    if (std::ranges::count(journal.freezers, *freezer) == 0) {
      journal.freezers.push_back(*freezer);
      context.journals.write(journal);
    }
    freeze(id.pid, *freezer, context.cancellation());
    if (!is_still(id.pid, "TD")) throw continued_by_another(id.pid);
  }
}

}  // namespace ckpt
