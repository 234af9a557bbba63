// Fails every step of every verb in turn, in three ways, and checks the job after the rollback and
// after `recover`.

#include <arpa/inet.h>
#include <fmt/core.h>
#include <gtest/gtest.h>

#include "core/container/mounts.h"
#include "core/job/capture/save_phases.h"
#include "core/job/preflight/host_checks.h"
#include "core/job/verbs/check.h"
#include "core/job/verbs/migrate.h"
#include "core/job/verbs/recover.h"
#include "core/job/verbs/restore.h"
#include "core/job/verbs/resume.h"
#include "core/job/verbs/suspend.h"
#include "core/pipeline/verify.h"
#include "core/resources/sockets/kept_connections.h"
#include "tests/core/job/trial.h"

namespace ckpt {
namespace {

Trial::Verb saving(SaveOptions options, bool to_peer = false) {
  return [=](const Context& context, Trial& trial) mutable {
    options.pid = trial.world.job.pid;
    if (exists(trial.root / "files")) options.capture.files = {trial.root / "files"};
    const SnapshotRef destination =
        to_peer ? SnapshotRef{context.places.reach({}).snapshots, "snap"} : trial.snapshot(context);
    save(context, destination, {}, options);
  };
}

Trial::Verb suspending(bool to_disk) {
  return [=](const Context& context, Trial& trial) {
    suspend(context,
            {trial.world.job.pid, to_disk ? trial.snapshot(context).directory() : std::nullopt});
  };
}

Trial::Verb migrating(bool precopy) {
  return [=](const Context& context, Trial& trial) {
    migrate(context, {"peer", 1}, {.pid = trial.world.job.pid, .precopy = precopy});
  };
}

void resuming(const Context& context, Trial& trial) { resume(context, {trial.world.job.pid}); }
void recovering(const Context& context, Trial& trial) { recover(context, {trial.world.job.pid}); }

void restoring(const Context& context, Trial& trial) {
  restore(context, trial.snapshot(context), trial.restore_options, ThisHost());
}

void restoring_into_a_new_container(const Context& context, Trial& trial) {
  restore(context, trial.snapshot(context), {},
          ContainerSetup{trial.root / "root", {{"/dev/shm", trial.root / "new-shm"}}});
}

void verifying(const Context& context, Trial& trial) {
  Snapshot snapshot = trial.snapshot(context).open(Trust::kMustBeOurs);
  verify_snapshot(context.pipeline, snapshot);
}

void give_a_file(Trial& trial) {
  make_private_directory(trial.root / "files");
  replace_text(trial.root / "files/weights", "saved");
}

void give_a_connection(Trial& trial) {
  const auto tcp = [] { return UniqueFd(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)); };
  const UniqueFd listener = tcp();
  const UniqueFd near_end = tcp();
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  ASSERT_EQ(::bind(listener.get(), generic, size), 0);
  ASSERT_EQ(::listen(listener.get(), 1), 0);
  ASSERT_EQ(::getsockname(listener.get(), generic, &size), 0);
  ASSERT_EQ(::connect(near_end.get(), generic, size), 0);
  trial.far_end = UniqueFd(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
  trial.end_job();
  trial.world.job = fake::start_sleeper({{3, near_end.get()}});
}

bool is_connected(const Trial& trial) { return !wait_readable(trial.far_end.get(), Duration(0)); }

// The job is busybox, as the first process of a root that has nothing else but a /dev/shm.
void put_in_a_container(Trial& trial) {
  for (const char* name : {"root/dev/shm", "shm", "new-shm"})
    std::filesystem::create_directories(trial.root / name);
  std::filesystem::copy_file("/bin/busybox", trial.root / "root/busybox");
  replace_text(trial.root / "shm/queue", "saved");
  trial.end_job();
  const char* script =
      "mount --bind root root && mount --bind shm root/dev/shm && "
      "exec chroot root /busybox sleep 600";
  Subprocess runtime(
      {.command = {"unshare", "--mount", "--pid", "--fork", "setsid", "sh", "-c", script},
       .directory = trial.root});
  runtime.disown();
  const auto is_asleep = [&] {
    const pid_t pid = process_tree(runtime.pid()).back();
    const ProcessStatus status = process_status(pid).value_or(ProcessStatus());
    trial.world.job = status.id;
    return status.state == 'S' &&
           command_of(pid) == std::vector<std::string>{"/busybox", "sleep", "600"};
  };
  poll_until(is_asleep, "the container to start", {}, Duration(0));
}

/// Where the job is once the verb has succeeded.
enum class Goal { kRunning, kSuspended, kInSnapshot, kAtPeer };

struct Scenario {
  std::string name;
  Trial::Verb verb;
  Goal goal = Goal::kRunning;
  std::function<void(Trial&)> set_up = [](Trial&) {};
  /// What else the exit code promises.
  std::function<void(Trial&, int code)> check = [](Trial&, int) {};
};

std::vector<Scenario> scenarios() {
  const auto after = [](
                         const Trial::Verb& verb, void (*set_up)(Trial&) = [](Trial&) {}) {
    return [=](Trial& trial) {
      set_up(trial);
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
  const Trial::Verb stopping = saving({.stop = true});
  // The fake CRIU makes no namespaces, so a container's trial would mount its root in ours.
  const Trial::Verb stopping_a_container = saving({.stop = true, .skips_trial = true});
  const Trial::Verb keeping_connections =
      saving({.stop = true, .capture = {.keep_connections = std::chrono::seconds(30)}});
  const auto after_a_change_of_files = [=](Trial& trial) {
    after(stopping, give_a_file)(trial);
    replace_text(trial.root / "files/weights", "changed since");
    trial.restore_options.replaces_files = true;
  };

  const auto has_all_chunks = [](Trial& trial, int code) {
    EXPECT_TRUE(code != 0 || trial.has_snapshot());
    EXPECT_TRUE(!trial.has_snapshot() || trial.run(verifying) == 0);
  };
  const auto has_one_version_of_the_files = [](Trial& trial, int code) {
    if (code == fake::kDeathStatus) return;
    EXPECT_EQ(read_text(trial.root / "files/weights"), code == 0 ? "saved" : "changed since");
    EXPECT_TRUE(code == 0 || list_directory(trial.root / "files").size() == 1);
  };
  const auto has_its_layer_or_none = [](Trial& trial, int code) {
    if (code == 0) {
      EXPECT_EQ(read_text(trial.root / "new-shm/queue"), "saved");
    } else if (code != fake::kDeathStatus && !trial.world.may_have_run) {
      EXPECT_EQ(list_directory(trial.root / "new-shm"), std::vector<std::string>());
    }
  };
  const auto keeps_the_connection = [](Trial& trial, int code) {
    // A connection that a job may have used is of no use to its snapshot.
    const bool may_be_closed = !is_viable(trial.world.job) && code != 0 &&
                               (code == fake::kDeathStatus || trial.world.may_have_run);
    EXPECT_TRUE(may_be_closed || is_connected(trial));
  };

  return {
      {"SaveWithALateChunk", saving({}), Goal::kRunning,
       [](Trial& trial) { trial.world.has_late_chunk = true; }, has_all_chunks},
      {"SaveWithFiles", saving({}), Goal::kRunning, give_a_file, has_all_chunks},
      {"RestoreFiles", restoring, Goal::kRunning, after_a_change_of_files,
       has_one_version_of_the_files},
      {"SaveAndKeepConnections", keeping_connections, Goal::kInSnapshot, give_a_connection,
       keeps_the_connection},
      {"RestoreKeptConnections", restoring, Goal::kRunning,
       after(keeping_connections, give_a_connection), keeps_the_connection},
      {"ContainerSaveAndStop", stopping_a_container, Goal::kInSnapshot, put_in_a_container,
       has_all_chunks},
      {"ContainerRestore", restoring_into_a_new_container, Goal::kRunning,
       after(stopping_a_container, put_in_a_container), has_its_layer_or_none},
      {"Save", saving({})},
      {"SaveByTheDriver", saving({}), Goal::kRunning,
       [](Trial& trial) { trial.tuning.engine = EngineChoice::kDriver; }},
      {"SaveToAPeer", saving({}, true)},
      {"SaveAndStop", stopping, Goal::kInSnapshot},
      {"SuspendToRam", suspending(false), Goal::kSuspended},
      {"SuspendToDisk", suspending(true), Goal::kSuspended},
      {"ResumeFromRam", resuming, Goal::kRunning, after(suspending(false))},
      {"ResumeFromDisk", resuming, Goal::kRunning, after(suspending(true))},
      {"Restore", restoring, Goal::kRunning, after(stopping)},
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
  void SetUp() override {
    if (GetParam().name.starts_with("Container") && ::geteuid() != 0)
      GTEST_SKIP() << "only root can make a container";
  }

  /// Returns the number of steps that the verb took.
  static int try_fault(Fault fault, int step) {
    const Scenario& scenario = GetParam();
    Trial trial;
    scenario.set_up(trial);
    const bool ran = trial.job_runs();
    const bool existed = is_alive(trial.world.job);
    trial.world.faulted_step = {};
    trial.world.may_have_run = false;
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
    scenario.check(trial, code);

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

TEST(SavePhases, ACallerCanAbortAfterAnyOfThem) {
  const std::array phases = {&Save::prepare, &Save::pause, &Save::capture, &Save::release,
                             &Save::commit};
  for (std::size_t count = 1; count <= phases.size(); ++count) {
    Trial trial;
    const auto stepping = [&](const Context& context, Trial& /*trial*/) {
      auto [lock, survey] = lock_running_job(context, trial.world.job.pid, true);
      Blockers blockers;
      const DestinationFacts facts =
          check_save(context, survey, trial.snapshot(context), false, {}, blockers);
      Save save(context, {std::move(lock), survey, facts}, {trial.snapshot(context)});
      for (const auto phase : std::span(phases).first(count)) (save.*phase)();
      throw save.abort({Outcome::kUndone, "another node has failed", "Try again."});
    };
    EXPECT_EQ(trial.run(stepping), kUndone) << count;
    EXPECT_TRUE(trial.job_runs()) << count;
    EXPECT_EQ(trial.has_snapshot(), count == phases.size());
    EXPECT_EQ(trial.leftovers(), std::vector<std::string>()) << count;
  }
}

TEST(Check, RefusesWhatTheSaveWithTheSameOptionsRefuses) {
  Trial trial;
  const auto checking = [](const CheckOptions& options) {
    return [=](const Context& context, Trial& one) {
      check(context, {one.snapshot(context)}, options);
    };
  };
  const SaveOptions plain{.pid = trial.world.job.pid};
  const SaveOptions missing{.pid = plain.pid, .capture = {.files = {trial.root / "missing"}}};
  EXPECT_EQ(trial.run(checking({missing})), kRefused);
  EXPECT_EQ(trial.run(saving(missing)), kRefused);
  EXPECT_EQ(trial.run(checking({plain})), 0);
  EXPECT_EQ(trial.run(saving(plain)), 0);
  EXPECT_EQ(trial.run(checking({plain})), kRefused);
  EXPECT_EQ(trial.run(saving(plain)), kRefused);
  EXPECT_EQ(trial.run(checking({plain, true})), 0);
}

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

TEST(Journals, ThatOfAContainerIsSweptOnceTheContainerHasEnded) {
  if (::geteuid() != 0 || !pid_namespace_tag().empty()) GTEST_SKIP() << "needs root on the host";
  Trial trial;
  put_in_a_container(trial);
  // Held open, the namespace keeps its number from any other.
  const UniqueFd space = open_file(proc_path(trial.world.job.pid, "ns/pid"), O_RDONLY);
  const std::string tag = fmt::format("@{}", stat_of(space.get()).st_ino);
  JournalStore journals;
  journals.write({.root = 7, .namespace_tag = tag});
  journals.write({.root = 8, .namespace_tag = tag, .boot = "of a virtual machine"});
  const auto roots_after_sweep = [&] {
    EXPECT_EQ(
        trial.run([](const Context& context, Trial&) { context.journals.sweep(context.drafts); }),
        0);
    return transformed(journals.all(), &Journal::root);
  };
  EXPECT_EQ(roots_after_sweep().size(), 2U);
  trial.end_job();
  poll_until([&] { return !process_status(trial.world.job.pid); }, "the container to end", {},
             Duration(0));
  EXPECT_EQ(roots_after_sweep(), std::vector<pid_t>{8});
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

int main(int argc, char** argv) {
  if (const std::optional<int> status = ckpt::run_as_keeper()) return *status;
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
