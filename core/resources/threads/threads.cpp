// Each thread's CPUs, I/O priority and timer slack, which CRIU leaves out.

#include <fmt/ranges.h>
#include <sched.h>
#include <sys/syscall.h>

#include <cerrno>
#include <csignal>
#include <future>

#include "core/os/host.h"
#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace threads {

constexpr std::uint64_t kUsualTimerSlack = 50'000;
constexpr int kOfThread = 1;  // IOPRIO_WHO_PROCESS
// No class, as newer kernels report it, and the best-effort default, as older ones do.
constexpr std::array<long, 2> kUsualIoPriorities = {0, 2 << 13 | 4};

std::vector<int> cpus_in(const cpu_set_t& mask) {
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) cpus.push_back(cpu);
  }
  return cpus;
}

std::vector<int> cpus_of(pid_t thread) {
  cpu_set_t mask{};
  ::sched_getaffinity(thread, sizeof mask, &mask);
  return cpus_in(mask);
}

// All that our cpuset has, whichever of them this command was started on.
std::vector<int> available_cpus() {
  const auto widen = [] {
    cpu_set_t all;
    std::memset(&all, 0xff, sizeof all);
    ::sched_setaffinity(0, sizeof all, &all);
    return cpus_of(0);
  };
  return std::async(std::launch::async, widen).get();
}

// A container's cpuset is its engine's choice, and each copy has its own.
std::vector<int> cpus_for_job(pid_t root, bool is_container) {
  const std::optional<cpu_set_t> cpuset = is_container ? cpuset_of(root) : std::nullopt;
  return cpuset ? cpus_in(*cpuset) : available_cpus();
}

// CRIU's own code needs that signal.
void check_process(const SaveCheck& check, const ProcessStatus& process) {
  const pid_t pid = process.id.pid;
  const auto has_trap = [](pid_t thread, const char* set) {
    return (keyed_number(proc_path(thread, "status"), set, 16).value_or(0) >> (SIGTRAP - 1U) &
            1U) != 0;
  };
  if (!has_trap(pid, "ShdPnd") && std::ranges::none_of(threads_of(pid), [&](pid_t thread) {
        return has_trap(thread, "SigPnd");
      }))
    return;
  check.blockers.add({pid,
                      fmt::format("process {} has SIGTRAP pending, which CRIU cannot dump", pid),
                      "Have it take that signal.", ErrorId::kUndumpable});
}

void describe(const JobResources& resources, Manifest& manifest) {
  const std::vector<int> available = cpus_for_job(resources.tree[0], resources.is_container);
  for (const pid_t pid : resources.tree) {
    for (const pid_t thread : threads_of(pid)) {
      ThreadSettings settings{.cpus = cpus_of(thread)};
      if (std::ranges::includes(settings.cpus, available)) settings.cpus.clear();
      const long priority = ::syscall(SYS_ioprio_get, kOfThread, thread);
      if (priority > 0 && std::ranges::count(kUsualIoPriorities, priority) == 0)
        settings.io_priority = static_cast<int>(priority);
      const auto slack = number_in(proc_path(thread, "timerslack_ns"));
      if (slack != kUsualTimerSlack) settings.timer_slack = slack.value_or(0);
      // ckpt places its own threads near the GPU that the job has at the time.
      if (settings == ThreadSettings() ||
          read_text(proc_path(thread, "comm")).value_or("").starts_with("ckpt-"))
        continue;
      settings.thread = inner_id(thread);
      manifest.thread_settings.push_back(std::move(settings));
    }
  }
}

void check_restore(const RestoreCheck& check) {
  const std::vector<int> available = available_cpus();
  std::set<int> missing;
  for (const ThreadSettings& settings : check.manifest.thread_settings)
    std::ranges::set_difference(settings.cpus, available, std::inserter(missing, missing.end()));
  if (missing.empty()) return;
  check.blockers.add({0,
                      fmt::format("the threads that were bound to CPU {} are no longer bound, "
                                  "since this host or cpuset lacks it",
                                  fmt::join(missing, ", ")),
                      "Bind them again with taskset, if their speed depends on it.",
                      ErrorId::kCpusMissing, Blocker::Weight::kWarns});
}

void apply(const ThreadSettings& settings, pid_t thread, const std::vector<int>& available) {
  const auto must = [&](long result, const char* what) {
    if (result != 0) throw os_error(fmt::format("give thread {} its {}", thread, what), errno);
  };
  cpu_set_t mask{};
  for (const int cpu : settings.cpus) CPU_SET(cpu, &mask);
  if (!settings.cpus.empty() && std::ranges::includes(available, settings.cpus))
    must(::sched_setaffinity(thread, sizeof mask, &mask), "CPUs");
  if (settings.io_priority != 0)
    must(::syscall(SYS_ioprio_set, kOfThread, thread, settings.io_priority), "I/O priority");
  if (settings.timer_slack == 0) return;
  const Path slack = proc_path(thread, "timerslack_ns");
  write_all(open_file(slack, O_WRONLY).get(), text_bytes(std::to_string(settings.timer_slack)),
            slack);
}

void finish_restore(const RestoreScope& scope, const BuiltJob& job) {
  const Manifest& manifest = scope.manifest;
  if (manifest.thread_settings.empty()) return;
  PidMap threads = restored_threads(manifest, job.pids);
  const std::vector<int> available =
      cpus_for_job(job.pids.at(manifest.processes[0].pid), manifest.is_container());
  for (const ThreadSettings& settings : manifest.thread_settings) {
    if (threads.contains(settings.thread)) apply(settings, threads[settings.thread], available);
  }
}

}  // namespace threads

PidMap restored_threads(const Manifest& manifest, const PidMap& pids) {
  PidMap threads;
  for (const ProcessInfo& process : manifest.processes) {
    if (!pids.contains(process.pid)) continue;
    for (const pid_t thread : threads_of(pids.at(process.pid))) threads[inner_id(thread)] = thread;
  }
  return threads;
}

const Kind kThreads = {.check_process = threads::check_process,
                       .describe = threads::describe,
                       .check_restore = threads::check_restore,
                       .finish_restore = threads::finish_restore};

}  // namespace ckpt::kinds
