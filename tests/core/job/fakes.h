#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <csignal>

#include "core/job/context.h"
#include "core/os/subprocess.h"
#include "io/directory_repository.h"

// Stand-ins for all that a verb works with. Each of their calls is a step, at which a test can make
// the call fail, kill the worker, or press Ctrl-C. The job is a real process that only sleeps.
namespace ckpt::fake {

enum class Fault { kFailure, kDeath, kCancellation };
inline constexpr int kDeathStatus = 99;
inline constexpr std::string_view kGpuBytes = "the job's only GPU state";
inline constexpr std::string_view kLateBytes = "what stays on the GPU until the job runs";

/// What outlives a worker. It lies in memory that the test shares with its workers.
struct World {
  Fault fault = Fault::kFailure;
  int fault_at = 0;  ///< 0 for never.
  int steps = 0;
  std::array<char, 32> faulted_step{};
  Cancellation::Source interrupts;

  ProcessId job;
  GpuState gpu = GpuState::kRunning;
  bool is_external = false;  ///< The GPU's state is in a store, and nowhere else.
  bool is_half_built = false;
  bool has_late_chunk = false;
  bool may_have_run =
      false;  ///< The driver has put the job back, so its threads may have been let go.
  std::array<char, 16> snapshot_id{};
  enum class Target { kNothing, kReady, kRunning, kAborted } target = Target::kNothing;

  /// A point between calls, at which nothing can fail.
  void pass(const char* name) {
    if (++steps != fault_at) return;
    std::string_view(name).copy(faulted_step.data(), faulted_step.size() - 1);
    if (fault == Fault::kDeath) ::_exit(kDeathStatus);
    if (fault == Fault::kCancellation) interrupts.request();
  }
  void step(const char* name) {
    pass(name);
    if (steps == fault_at && fault == Fault::kFailure) throw os_error(name, EIO);
  }
};

inline ProcessId start_sleeper(const std::map<int, int>& descriptors = {}) {
  Subprocess sleeper({.command = {"sleep", "600"},
                      .descriptors = descriptors,
                      .directory = "/",
                      .own_session = true});
  sleeper.disown();
  const auto is_asleep = [&] { return process_status(sleeper.pid()).value().state == 'S'; };
  poll_until(is_asleep, "the job to start", {}, Duration(0));
  return process_status(sleeper.pid()).value().id;
}

class Host final : public GpuHost {
  template <typename Call>
  static auto answer(Call call) {
    std::packaged_task<decltype(call())()> task(call);
    task();
    return task.get_future().share();
  }

 public:
  explicit Host(World& world) : world_(world) {}

  void load() override {}
  std::optional<std::string> library_of(pid_t /*pid*/) override { return "libcuda.so.1"; }
  Inventory inventory() override {
    return {"580", {{{"GPU-0", "Fake", kGiB}, "", kGiB, {{world_.job.pid, kMiB}}}}};
  }
  std::map<pid_t, std::uint64_t> imported_bytes(const std::vector<pid_t>& /*pids*/) override {
    return {};
  }
  std::shared_future<std::optional<GpuState>> state(pid_t /*pid*/) override {
    return answer([&] {
      world_.step("get the state");
      return std::optional(world_.gpu);
    });
  }
  std::shared_future<pid_t> driver_thread(pid_t pid) override {
    return answer([&] { return pid; });
  }
  std::shared_future<void> lock(pid_t /*pid*/, Duration /*timeout*/) override {
    return change("lock", GpuState::kRunning, GpuState::kLocked);
  }
  std::shared_future<void> checkpoint(pid_t /*pid*/) override {
    return change("checkpoint", GpuState::kLocked, GpuState::kCheckpointed);
  }
  std::shared_future<void> restore(pid_t /*pid*/, const GpuMap& /*map*/) override {
    if (world_.is_external) world_.gpu = GpuState::kFailed;
    world_.may_have_run = true;
    return change("restore", GpuState::kCheckpointed, GpuState::kLocked);
  }
  std::shared_future<void> unlock(pid_t /*pid*/) override {
    return change("unlock", GpuState::kLocked, GpuState::kRunning);
  }

 private:
  std::shared_future<void> change(const char* name, GpuState from, GpuState to) {
    return answer([&] {
      world_.step(name);
      world_.gpu = world_.gpu == from ? to : GpuState::kFailed;
      world_.pass(name);
    });
  }

  World& world_;
};

/// Streams the state as one chunk. The job is lost if that chunk is.
class Mover final : public DriverCopy {
 public:
  Mover(World& world, Pipeline& pipeline, const GpuJob& job)
      : world_(world), pipeline_(pipeline), job_(job) {}

  bool can_stream() const override { return true; }
  void arm(const CheckpointPlan& plan) override {
    world_.step("arm");
    plan_ = plan;
  }

  Checkpoint checkpoint(DriverCycle& driver, const Tick& tick) override {
    std::vector<StreamInfo> streams = driver.checkpoint(tick);
    if (plan_.store == nullptr) return {streams};
    plan_.store->store({.bytes = text_bytes(kGpuBytes)});
    plan_.store->drain();
    plan_.snapshot_id.copy(world_.snapshot_id.data(), world_.snapshot_id.size());
    world_.is_external = true;
    world_.step("stream");
    streams[0].bytes = kGpuBytes.size();
    if (!world_.has_late_chunk || plan_.late_store == nullptr) return {streams};
    streams[0].bytes += kLateBytes.size();
    return {streams, [this](const Tick& late_tick) {
              if (world_.gpu != GpuState::kRunning)
                throw std::logic_error("the job waits for this");
              world_.step("store the late chunk");
              late_tick();
              plan_.late_store->store({0, kGpuBytes.size(), 1, text_bytes(kLateBytes)});
              world_.step("finish the late chunk");
            }};
  }

  std::vector<ExternalStream> external_streams() const override {
    if (!world_.is_external || job_.living().empty()) return {};
    return {{world_.job.pid,
             0,
             kGpuBytes.size(),
             1,
             {world_.snapshot_id.begin(), world_.snapshot_id.end()}}};
  }
  void prefetch(const StoredChunks& chunks, std::span<const StreamInfo> /*streams*/,
                std::size_t /*window_bytes*/) override {
    chunks_ = &chunks;
  }

  void restore(DriverCycle& driver, const DriverCycle::RestoreHooks& hooks) override {
    const auto feed = [&] {
      if (hooks.before_driver) hooks.before_driver();
      if (!world_.is_external) return;
      world_.step("feed");
      const Bytes found = pipeline_.read_chunk(*chunks_->records, chunks_->extents.at(0));
      world_.is_external = !std::ranges::equal(found, text_bytes(kGpuBytes));
    };
    driver.restore({hooks.reserve_room, feed, hooks.tick});
  }
  bool has_checked_all() const override { return !world_.is_external; }
  void disarm() override { world_.step("disarm"); }

 private:
  World& world_;
  Pipeline& pipeline_;
  const GpuJob& job_;
  CheckpointPlan plan_;
  const StoredChunks* chunks_ = nullptr;
};

class Engines final : public EngineFactory {
 public:
  Engines(World& world, GpuHost& host, Pipeline& pipeline)
      : world_(world), host_(host), pipeline_(pipeline) {}

  std::unique_ptr<GpuEngine> choose(EngineChoice choice, GpuJob job,
                                    const Inventory& /*inventory*/) override {
    if (choice != EngineChoice::kDriver) return adopt(job);
    return std::make_unique<GpuEngine>(host_, pipeline_, std::make_unique<GpuJob>(job),
                                       std::make_unique<DriverCopy>());
  }
  void arm(std::unique_ptr<GpuEngine>& engine, EngineChoice /*choice*/, const CheckpointPlan& plan,
           const Inventory& /*inventory*/) override {
    engine->arm(plan);
  }
  std::unique_ptr<GpuEngine> adopt(GpuJob job) override {
    auto owned = std::make_unique<GpuJob>(std::move(job));
    auto mover = std::make_unique<Mover>(world_, pipeline_, *owned);
    return std::make_unique<GpuEngine>(host_, pipeline_, std::move(owned), std::move(mover));
  }
  std::unique_ptr<GpuEngine> for_snapshot(const Manifest& /*manifest*/, GpuJob job) override {
    return adopt(std::move(job));
  }
  EngineResidue residue_in(pid_t pid) override { return {0, 0, world_.is_external, pid}; }
  TrackedSharing sharing_among(const std::vector<CudaProcess>& /*cuda*/) override { return {}; }

 private:
  World& world_;
  GpuHost& host_;
  Pipeline& pipeline_;
};

class Dump final : public CriuDump {
 public:
  explicit Dump(World& world) : world_(world) {}

  ProcessId process() const override { return {}; }
  void wait_until_ready() override { world_.step("ready CRIU"); }
  void freeze(ChunkStore& store, std::vector<StreamInfo>& streams) override {
    constexpr std::string_view kPages = "the job's memory";
    if (world_.gpu != GpuState::kCheckpointed) throw std::logic_error("the job is on its GPU");
    store.store({static_cast<std::uint32_t>(streams.size()), 0, 0, text_bytes(kPages)});
    streams.push_back({StreamKind::kCriuFile, "pages-1.img", 0, kPages.size()});
    world_.step("dump");
  }
  ProbedThreads probed_threads() const override { return {}; }
  std::set<std::string> watched_paths() const override { return {}; }
  std::map<std::uint64_t, TcpPosition> tcp_positions() const override { return {}; }
  Namespaces make_trial_namespaces(pid_t /*root*/, const std::set<pid_t>& /*pids*/,
                                   const Path& /*scratch*/, bool /*is_early*/) override {
    return {};
  }
  void try_restore(const Trial& /*trial*/) override { world_.step("trial"); }
  void drain(std::vector<StreamInfo>& /*streams*/) override { world_.step("drain"); }
  void release() override { world_.step("release"); }
  void store_late() override { world_.step("store the late pages"); }

 private:
  World& world_;
};

class Restore final : public CriuRestore {
 public:
  Restore(World& world, const Subject& subject)
      : world_(world), manifest_(subject.snapshot.manifest) {
    for (const auto& [pid, fd, ours] : subject.stand_ins.by_descriptor) descriptors_[fd] = ours;
  }

  ProcessId process() const override { return {}; }
  void run(const std::function<void(const PidMap&)>& on_built) override {
    world_.step("build");
    world_.job = start_sleeper(descriptors_);
    send_signal(world_.job, SIGSTOP);
    world_.is_half_built = world_.is_external = true;
    world_.gpu = GpuState::kCheckpointed;
    manifest_.id.copy(world_.snapshot_id.data(), world_.snapshot_id.size());
    on_built({{manifest_.processes[0].pid, world_.job.pid}});
    world_.is_half_built = false;
    world_.step("finish building");
  }

 private:
  World& world_;
  const Manifest& manifest_;
  std::map<int, int> descriptors_;
};

class FakeCriu final : public Criu {
 public:
  explicit FakeCriu(World& world) : world_(world) {}

  void find_in_background() override {}
  std::string version() override { return "4.2"; }
  void check_kernel() override {}
  void check_dumps_sockets() override {}
  void check_makes_trials(pid_t /*root*/) override {}
  std::unique_ptr<CriuDump> start_dump(Pipeline& /*pipeline*/, const Path& /*directory*/,
                                       const CriuDump::Subject& /*subject*/) override {
    world_.step("start CRIU");
    return std::make_unique<Dump>(world_);
  }
  std::unique_ptr<CriuRestore> start_restore(Pipeline& /*pipeline*/, const Path& /*directory*/,
                                             const CriuRestore::Subject& subject) override {
    world_.step("start CRIU");
    return std::make_unique<Restore>(world_, subject);
  }

 private:
  World& world_;
};

class Journals final : public JournalStore {
 public:
  explicit Journals(World& world) : world_(world) {}

  void write(const Journal& journal) override {
    world_.step("write the journal");
    JournalStore::write(journal);
    world_.pass("write the journal");
  }
  void close(const Journal& journal, Drafts& drafts) noexcept override {
    world_.pass("close the journal");
    JournalStore::close(journal, drafts);
  }

 private:
  World& world_;
};

class Writer final : public SnapshotSink {
 public:
  Writer(World& world, std::unique_ptr<SnapshotSink> real)
      : world_(world), real_(std::move(real)) {}

  void write(Bytes record, Done done) override { real_->write(record, std::move(done)); }
  bool is_immediate() const override { return real_->is_immediate(); }
  std::unique_ptr<RecordSource> read_back() override { return real_->read_back(); }
  void commit(Manifest& manifest, std::span<const Extent> extents) override {
    world_.step("commit");
    real_->commit(manifest, extents);
    world_.pass("commit");
  }

 private:
  World& world_;
  std::unique_ptr<SnapshotSink> real_;
};

class Disk final : public LocalStorage {
 public:
  Disk(World& world, Pipeline& pipeline)
      : LocalStorage(IoMode::kSync, pipeline.monitor(), {}), world_(world) {}

  void clean_up(const Path& directory, const std::string& id) noexcept override {
    LocalStorage::clean_up(directory, id);
    world_.pass("clean up");
  }
  void remove(const Path& directory, const std::string& id) noexcept override {
    LocalStorage::remove(directory, id);
    world_.pass("remove");
  }
  StoredChunks salvage(const std::vector<Path>& directories, const std::string& id,
                       const std::vector<Path>& files, const OpenRecord& open) override {
    world_.step("salvage");
    return LocalStorage::salvage(directories, id, files, open);
  }

 private:
  World& world_;
};

/// A real directory, which passes for a disk wherever it is.
class Directory final : public Repository {
 public:
  Directory(World& world, std::shared_ptr<Repository> real)
      : world_(world), real_(std::move(real)) {}

  std::string address_of(const std::string& name) const override { return real_->address_of(name); }
  std::optional<Path> directory_of(const std::string& name) const override {
    return real_->directory_of(name);
  }
  std::vector<Listing> list(const std::string& prefix) override { return real_->list(prefix); }
  void remove(const std::string& name, const std::string& id) override { real_->remove(name, id); }
  void sweep() override { real_->sweep(); }
  DestinationFacts examine(const std::string& name, bool replace) override {
    DestinationFacts facts = real_->examine(name, replace);
    facts.in_memory = false;
    return facts;
  }
  std::unique_ptr<SnapshotSink> create(const std::string& name,
                                       const CreateOptions& options) override {
    world_.step("create a directory");
    return std::make_unique<Writer>(world_, real_->create(name, options));
  }
  Snapshot open(const std::string& name, Trust trust) override {
    world_.step("open");
    return real_->open(name, trust);
  }

 private:
  World& world_;
  const std::shared_ptr<Repository> real_;
};

class Upload final : public SnapshotSink {
 public:
  explicit Upload(World& world) : world_(world) {}

  void write(Bytes record, Done done) override {
    done({.bytes = static_cast<std::uint32_t>(record.size())}, nullptr);
  }
  bool is_immediate() const override { return false; }
  void commit(Manifest& /*manifest*/, std::span<const Extent> /*extents*/) override {
    world_.step("commit at the peer");
  }

 private:
  World& world_;
};

/// Each of its answers can also be lost after it has acted.
class Target final : public Repository, public MigrationTarget {
 public:
  explicit Target(World& world) : world_(world) {}

  std::string address_of(const std::string& name) const override { return "tcp://peer:1/" + name; }
  std::vector<Listing> list(const std::string& /*prefix*/) override {
    throw std::logic_error("no verb lists");
  }
  Snapshot open(const std::string& /*name*/, Trust /*trust*/) override {
    throw std::logic_error("no verb here reads from the peer");
  }
  void remove(const std::string& /*name*/, const std::string& /*id*/) override {
    throw std::logic_error("no verb removes");
  }
  void sweep() override { throw std::logic_error("no verb sweeps"); }
  bool fill(const Arrival& /*arrival*/, const Manifest& /*job*/,
            std::span<const Extent> /*extents*/) override {
    throw std::logic_error("no job here is tracked");
  }
  DestinationFacts examine(const std::string& /*name*/, bool /*replace*/) override {
    world_.step("examine the peer");
    return {.free_bytes = kGiB};
  }
  std::unique_ptr<SnapshotSink> create(const std::string& /*name*/,
                                       const CreateOptions& /*options*/) override {
    world_.step("begin an upload");
    return std::make_unique<Upload>(world_);
  }

  std::vector<Blocker> check(const Manifest& /*job*/, const Arrival& /*arrival*/) override {
    world_.step("check at the peer");
    return {};
  }
  void prepare(const Arrival& /*arrival*/) override {
    world_.step("ask to prepare");
    world_.target = World::Target::kReady;
    world_.step("hear READY");
  }
  Decision decide(const std::string& /*id*/, bool go) override {
    using enum World::Target;
    world_.step("ask to decide");
    if (world_.target != kRunning)
      world_.target = go && world_.target == kReady ? kRunning : kAborted;
    world_.step("hear the decision");
    return {world_.target == kRunning ? Decision::State::kRunning : Decision::State::kAborted, 1};
  }
  void forget(const std::string& /*id*/) override { world_.step("forget"); }

 private:
  World& world_;
};

class FakePlaces final : public Places {
 public:
  FakePlaces(World& world, Disk& disk) : world_(world), disk_(disk) {}

  Peer reach(const PeerAddress& /*address*/) override {
    const auto target = std::make_shared<Target>(world_);
    return {target, target};
  }

 private:
  std::shared_ptr<Repository> repository_at(const Location& folder) override {
    return std::make_shared<Directory>(world_, directory_repository(disk_, folder.directory));
  }

  World& world_;
  Disk& disk_;
};

}  // namespace ckpt::fake
