#include "core/criu/trial.h"

#include <fmt/core.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/statfs.h>

#include <cerrno>
#include <csignal>

#include "core/base/log.h"
#include "core/base/scope_exit.h"
#include "core/base/thread_group.h"
#include "core/base/wait.h"
#include "core/criu/mending.h"
#include "core/criu/trial_files.h"
#include "core/os/rest_clock.h"

namespace ckpt {
namespace {

// CRIU asks for files as it goes, so one that sleeps this long between two is waiting for ever.
constexpr std::chrono::seconds kRestMax(10);
// One that spins, or waits for a disk that has gone, must not keep the job paused for good either.
constexpr std::chrono::seconds kSilenceMax(120);
// A trial that finds nothing cached learns the kernel's features itself.
constexpr std::chrono::seconds kLearningTimeMax(10);

Error failed_trial(const std::string& cause) {
  return {Outcome::kUndone, "the snapshot failed its trial restore, so the job runs on: " + cause,
          "Remove that cause from the job; --verbose prints CRIU's whole log. --no-trial ends the "
          "job without knowing that it can come back.",
          ErrorId::kTrialFailed};
}

void make_nodes(const Path& directory, const std::map<Path, mode_t>& nodes) {
  for (const auto& [name, type] : nodes) {
    const Path path = directory / name;
    const int result = S_ISDIR(type)
                           ? ::mkdir(path.c_str(), 0700)
                           : ::mknod(path.c_str(), (S_ISFIFO(type) ? type : S_IFREG) | 0700U, 0);
    if (result != 0) throw os_error("create " + path.string(), errno);
  }
}

}  // namespace

Namespaces make_trial_namespaces(const CriuProgram& program, pid_t root,
                                 const std::set<pid_t>& pids, const Path& scratch, bool is_early) {
  // CRIU keeps what it has learnt there, but only on a tmpfs, and most containers have none.
  const Path cache = "/run";
  struct statfs where {};
  if (!is_early || ::statfs(cache.c_str(), &where) != 0 || where.f_type == TMPFS_MAGIC)
    return Namespaces::for_trial(root, pids, scratch, {});
  Namespaces made = Namespaces::for_trial(root, pids, scratch, cache);
  std::optional<Subprocess> criu;
  made.run([&] {
    criu.emplace(Subprocess::Options{
        .command = {program.path, "check", "--no-default-config", "--feature", "mnt_id"},
        .environment = {"CRIU_CONFIG_FILE=/dev/null"},
        .directory = "/",
        .own_session = true});
  });
  criu->wait(kLearningTimeMax);
  return made;
}

void run_trial(const CriuProgram& program, CriuFiles files, const CriuDump::Trial& trial,
               const Cancellation& cancellation) {
  mend_files(files, trial.manifest, trial.stand_ins);
  plan_memory(files);
  if (!trial.sets_clock) leave_clock(files, trial.manifest.processes[0].pid);
  const bool is_container = trial.manifest.is_container();
  const std::map<Path, mode_t> nodes =
      make_harmless(files, trial.pids, is_container ? std::nullopt : std::optional(trial.scratch));
  trial.namespaces.run([&] { make_nodes(trial.scratch, nodes); });

  CriuRun::Options options =
      restore_options(trial.directory, trial.manifest, trial.stand_ins, trial.container_options);
  if (is_container)
    options.arguments.push_back(
        fmt::format("--external=mnt[{}]:{}", kScratchMount, trial.scratch.string()));
  CriuRun criu(program, options, trial.namespaces);
  ThreadGroup writers;
  // The copy ends with its namespace's first process, which in turn waits for CRIU to be reaped.
  const ScopeExit end_copy([&] {
    // It would otherwise leave the directory in which it has put a container's mounts together.
    if (is_container) {
      criu.hang_up();
      criu.process().wait(std::chrono::seconds(2));
    }
    ::kill(trial.namespaces.init(), SIGKILL);
    criu.process().kill();
  });
  WaitNotice silence("the trial restore");
  RestClock rest(criu.process().pid());
  for (std::uint64_t requests = 0; rest.read() < kRestMax && silence.stalled_for() < kSilenceMax;
       silence.tick(requests)) {
    cancellation.throw_if_requested();
    writers.reap();
    const CriuRun::Event event = criu.next_event();
    if (event.kind == CriuRun::Event::Kind::kHook) return;
    if (event.kind == CriuRun::Event::Kind::kExit) throw failed_trial(criu.failure().what());
    if (event.kind != CriuRun::Event::Kind::kFile) continue;
    ++requests;
    rest = RestClock(criu.process().pid());
    const auto file = files.find(event.name);
    criu.answer(file != files.end());
    if (file == files.end()) continue;
    writers.start([&bytes = file->second, owned = criu.take_pipe()]() mutable {
      const UniqueFd pipe = std::move(owned);
      // If this fails, CRIU has gone, and its log says why.
      log::if_fails(log::detail, [&] { write_all(pipe.get(), bytes, "to CRIU"); });
    });
  }
  criu.show_log();
  throw failed_trial(rest.read() >= kRestMax
                         ? "CRIU waits for something that does not come"
                         : fmt::format("CRIU has been busy with one step for {} s, as on a host "
                                       "that is short of cores or whose disk has stalled",
                                       kSilenceMax.count()));
}

}  // namespace ckpt
