#pragma once

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "core/base/log.h"
#include "tests/core/job/fakes.h"

namespace ckpt {

using fake::Fault;
using fake::World;

inline constexpr int kUndone = static_cast<int>(Outcome::kUndone);
inline constexpr int kRefused = static_cast<int>(Outcome::kRefused);
inline constexpr int kDied = static_cast<int>(Outcome::kDied);
inline constexpr int kBug = 98;

/// One job, and the workers that are run on it.
class Trial {
 public:
  using Verb = std::function<void(const Context&, Trial&)>;

  Trial()
      : world(*new (::mmap(nullptr, sizeof(World), PROT_READ | PROT_WRITE,
                           MAP_SHARED | MAP_ANONYMOUS, -1, 0)) World) {
    ::prctl(PR_SET_CHILD_SUBREAPER, 1);
    for (const char* name : {"state", "spool", "out"}) make_private_directory(root / name);
    ::setenv("CKPT_STATE_DIR", (root / "state").c_str(), 1);
    world.job = fake::start_sleeper();
  }
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;
  ~Trial() {
    end_job();
    remove_tree(root);
    ::munmap(&world, sizeof world);
  }

  /// Runs `verb` in a worker of its own, and returns the exit code.
  int run(const Verb& verb, Fault fault = Fault::kFailure, int fault_at = 0) {
    world.fault = fault;
    world.fault_at = fault_at;
    world.steps = 0;
    const pid_t worker = ::fork();
    if (worker == 0) ::_exit(work(verb));
    int status = 0;
    ::waitpid(worker, &status, 0);
    // CRIU takes down what it has half built.
    if (std::exchange(world.is_half_built, false)) end_job();
    return shell_status(status);
  }

  void end_job() const {
    send_signal(world.job, SIGKILL);
    ::waitpid(world.job.pid, nullptr, 0);
  }

  bool job_runs() const {
    return is_viable(world.job) && process_status(world.job.pid).value().state != 'T' &&
           world.gpu == GpuState::kRunning && !world.is_external;
  }
  bool has_snapshot() const { return std::filesystem::exists(root / "out/snap/manifest.json"); }
  SnapshotRef snapshot(const Context& context) const {
    return context.places.resolve(root / "out/snap");
  }
  std::vector<std::string> leftovers() const {
    std::vector<std::string> names;
    for (const char* directory : {"state", "spool", "out"}) {
      for (const std::string& name : list_directory(root / directory)) {
        // A keeper has the connections of a job that is in its snapshot.
        if (name.ends_with(".connections") && !is_viable(world.job)) continue;
        if (name != "snap" || !has_snapshot()) names.push_back(name);
      }
    }
    return names;
  }

  const Path root = Path("/dev/shm") / ("ckpt-test-" + random_id());
  World& world;
  Tuning tuning{.spool = root / "spool"};
  RestoreOptions restore_options;
  UniqueFd far_end;  ///< Of the job's connection, if it has one.

 private:
  int work(const Verb& verb) {
    log::set_level(log::Level::kQuiet);
    Monitor monitor;
    Pipeline pipeline(monitor, 1, world.interrupts.token().renewed());
    fake::Disk storage(world, pipeline);
    fake::Journals journals(world);
    const auto host = std::make_shared<fake::Host>(world);
    fake::Engines engines(world, *host, pipeline);
    fake::FakeCriu criu(world);
    fake::FakePlaces places(world, storage);
    Report report;
    try {
      verb({pipeline,
            storage,
            journals,
            *host,
            engines,
            criu,
            places,
            {true, true, true, true},
            tuning,
            report},
           *this);
      return 0;
    } catch (...) {
      const Error error = current_error();
      const bool is_bug = error.id() == ErrorId::kInternal;
      if (is_bug) log::error(error.what(), error.remedy());
      return is_bug || error.remedy().empty() ? kBug : static_cast<int>(error.outcome());
    }
  }
};

}  // namespace ckpt
