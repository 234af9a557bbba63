// Fails every step of every verb in turn, in three ways, and checks the job after the rollback and
// after `recover`.

#include <fmt/core.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "core/base/log.h"
#include "core/job/verbs/migrate.h"
#include "core/job/verbs/recover.h"
#include "core/job/verbs/restore.h"
#include "core/job/verbs/resume.h"
#include "core/job/verbs/save.h"
#include "core/job/verbs/suspend.h"
#include "tests/core/job/fakes.h"

namespace ckpt {
namespace {

using fake::Fault;
using fake::World;

constexpr int kUndone = static_cast<int>(Outcome::kUndone);
constexpr int kRefused = static_cast<int>(Outcome::kRefused);
constexpr int kDied = static_cast<int>(Outcome::kDied);
constexpr int kBug = 98;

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
        if (name != "snap" || !has_snapshot()) names.push_back(name);
      }
    }
    return names;
  }

  const Path root = Path("/dev/shm") / ("ckpt-test-" + random_id());
  World& world;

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
            std::nullopt,
            report},
           *this);
      return 0;
    } catch (...) {
      const Error error = current_error();
      const bool is_bug =
          std::string_view(error.what()).find("internal error") != std::string::npos;
      if (is_bug || world.fault_at == 0) log::detail(error.what());
      return is_bug || error.remedy().empty() ? kBug : static_cast<int>(error.outcome());
    }
  }
};

Trial::Verb saving(SaveOptions options, bool to_peer = false) {
  return [=](const Context& context, Trial& trial) mutable {
    options.pid = trial.world.job.pid;
    options.spool = trial.root / "spool";
    const auto destination =
        to_peer ? SnapshotRef{context.places.reach({}).snapshots, "snap"} : trial.snapshot(context);
    save(context, destination, options);
  };
}

Trial::Verb suspending(bool to_disk) {
  return [=](const Context& context, Trial& trial) {
    const auto destination = trial.snapshot(context);
    suspend(context, {trial.world.job.pid, to_disk ? &destination : nullptr});
  };
}

Trial::Verb migrating(bool precopy) {
  return [=](const Context& context, Trial& trial) {
    migrate(context, {.pid = trial.world.job.pid,
                      .target = {"peer", 1},
                      .precopy = precopy,
                      .spool = trial.root / "spool"});
  };
}

void resuming(const Context& context, Trial& trial) { resume(context, {trial.world.job.pid}); }
void recovering(const Context& context, Trial& trial) { recover(context, {trial.world.job.pid}); }
void restoring(const Context& context, Trial& trial) {
  restore(context, trial.snapshot(context), {});
}

/// Where the job is once the verb has succeeded.
enum class Goal { kRunning, kSuspended, kInSnapshot, kAtPeer };

struct Scenario {
  std::string name;
  Trial::Verb verb;
  Goal goal = Goal::kRunning;
  std::function<void(Trial&)> set_up = [](Trial&) {};
};

std::vector<Scenario> scenarios() {
  const auto after = [](const Trial::Verb& verb) {
    return [=](Trial& trial) {
      ASSERT_EQ(trial.run(verb), 0);
      if (!is_alive(trial.world.job)) trial.end_job();
    };
  };
  const auto after_a_dead_save = [](Trial& trial) {
    for (int step = 1; !trial.world.is_external; ++step) {
      ASSERT_EQ(trial.run(recovering), 0);
      ASSERT_EQ(trial.run(saving({}), Fault::kDeath, step), fake::kDeathStatus);
    }
  };
  return {
      {"Save", saving({})},
      {"SaveByTheDriver", saving({.pause = {EngineChoice::kDriver}})},
      {"SaveToAPeer", saving({}, true)},
      {"SaveAndStop", saving({.stop = true}), Goal::kInSnapshot},
      {"SuspendToRam", suspending(false), Goal::kSuspended},
      {"SuspendToDisk", suspending(true), Goal::kSuspended},
      {"ResumeFromRam", resuming, Goal::kRunning, after(suspending(false))},
      {"ResumeFromDisk", resuming, Goal::kRunning, after(suspending(true))},
      {"Restore", restoring, Goal::kRunning, after(saving({.stop = true}))},
      {"Recover", recovering, Goal::kRunning, after_a_dead_save},
      {"Migrate", migrating(false), Goal::kAtPeer},
      {"MigrateWithPrecopy", migrating(true), Goal::kAtPeer},
  };
}

bool has_reached(Goal goal, const Trial& trial) {
  const World& world = trial.world;
  switch (goal) {
    case Goal::kRunning:
      return trial.job_runs();
    case Goal::kSuspended:
      return is_viable(world.job) && world.gpu == GpuState::kCheckpointed;
    case Goal::kInSnapshot:
      return !is_viable(world.job) && trial.has_snapshot();
    case Goal::kAtPeer:
      return !is_viable(world.job) && world.target == World::Target::kRunning;
  }
  return false;
}

class Verbs : public testing::TestWithParam<Scenario> {
 protected:
  /// Returns the number of steps that the verb took.
  static int try_fault(Fault fault, int step) {
    const Scenario& scenario = GetParam();
    Trial trial;
    scenario.set_up(trial);
    const bool ran = trial.job_runs();
    const bool existed = is_alive(trial.world.job);
    trial.world.faulted_step = {};
    const int code = trial.run(scenario.verb, fault, step);
    const int steps = trial.world.steps;
    SCOPED_TRACE(fmt::format("step {} ({}), exit {}", step, trial.world.faulted_step.data(), code));

    // What the exit code promises.
    EXPECT_NE(code, kBug);
    EXPECT_NE(code, kDied);
    EXPECT_TRUE(step != 0 || code == 0);
    EXPECT_TRUE(code != 0 || has_reached(scenario.goal, trial));
    if (code == kUndone || code == kRefused) {
      EXPECT_EQ(trial.job_runs(), ran);
      EXPECT_EQ(is_viable(trial.world.job), existed);
      EXPECT_TRUE((existed && !ran) || trial.leftovers().empty());
    }
    EXPECT_FALSE(trial.job_runs() && trial.world.target == World::Target::kRunning);

    // Whatever happened, exactly one copy of the job can be had, with its state.
    trial.run(recovering);
    if (trial.world.target == World::Target::kRunning) {
      EXPECT_FALSE(is_viable(trial.world.job));
      return steps;
    }
    if (!is_viable(trial.world.job)) {
      EXPECT_TRUE(scenario.goal == Goal::kInSnapshot || !existed);
      trial.end_job();
      EXPECT_EQ(trial.run(restoring), 0);
    }
    EXPECT_TRUE(trial.job_runs());
    EXPECT_EQ(trial.leftovers(), std::vector<std::string>());
    return steps;
  }

  static void try_at_every_step(Fault fault) {
    const int steps = try_fault(fault, 0);
    ASSERT_GT(steps, 8);
    for (int step = 1; step <= steps; ++step) try_fault(fault, step);
  }
};

TEST_P(Verbs, AFailureAtAnyStepCostsNothing) { try_at_every_step(Fault::kFailure); }
TEST_P(Verbs, TheWorkersDeathAtAnyStepCostsNothing) { try_at_every_step(Fault::kDeath); }
TEST_P(Verbs, CtrlCAtAnyStepCostsNothing) { try_at_every_step(Fault::kCancellation); }

INSTANTIATE_TEST_SUITE_P(, Verbs, testing::ValuesIn(scenarios()),
                         [](const auto& test) { return test.param.name; });

TEST(JournalStates, AStepThatTheTableLacksIsRefusedAndNotWritten) {
  const Trial trial;
  JournalStore journals;
  Journal journal{.root = trial.world.job.pid, .processes = {trial.world.job}};
  journals.write(journal);
  EXPECT_THROW(journals.advance(journal, JobState::kCommitted), std::logic_error);
  EXPECT_EQ(journals.find(journal.root).value().state, JobState::kPausing);
  journals.advance(journal, JobState::kSuspended);
  EXPECT_EQ(journals.find(journal.root).value().state, JobState::kSuspended);
}

class GpuLock : public testing::Test {
 protected:
  Outcome outcome_of_waiting(const GpuWait& wait) {
    try {
      reserve_gpu_room(host, needs, wait);
    } catch (const Error& error) {
      return error.outcome();
    }
    return Outcome::kUnknown;
  }

  Trial trial;
  fake::Host host{trial.world};
  const std::vector<GpuUse> needs = {{"GPU-0", kMiB}};
  const std::vector<HostLock> held = reserve_gpu_room(host, needs, {});
};

TEST_F(GpuLock, ItsWaitEndsAtCtrlC) {
  trial.world.interrupts.request();
  EXPECT_EQ(outcome_of_waiting({Duration(0), trial.world.interrupts.token()}), Outcome::kUndone);
}

TEST_F(GpuLock, ItsWaitEndsAtTheDeadline) {
  EXPECT_EQ(outcome_of_waiting({Duration(60), {}}), Outcome::kRefused);
}

}  // namespace
}  // namespace ckpt
