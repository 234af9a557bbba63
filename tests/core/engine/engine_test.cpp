// The contract of GpuEngine, for every engine, on the simulated driver and the sample job.

#include <fcntl.h>
#include <gtest/gtest.h>

#include <csignal>

#include "core/engine/device/holder.h"
#include "core/engine/engine_factory.h"
#include "core/os/subprocess.h"
#include "core/pipeline/memory_pack.h"

namespace ckpt {
namespace {

struct Case {
  std::string name;
  EngineChoice choice = EngineChoice::kDriver;
  bool to_store = false;
  bool runs_on = false;
};

class Engines : public testing::TestWithParam<Case> {
 protected:
  void SetUp() override {
    make_private_directory(root_);
    ::setenv("SIM_GPU_DIR", root_.c_str(), 1);
    ::setenv("CKPT_STATE_DIR", root_.c_str(), 1);
    const UniqueFd log = open_file(root_ / "log", O_WRONLY | O_CREAT | O_APPEND);
    job_.emplace(Subprocess::Options{
        .command = {CKPT_SAMPLE_JOB, "--gpu-mem", "40M", "--host-mem", "1M"},
        .environment = {GetParam().choice == EngineChoice::kDevice ? "LD_PRELOAD=" CKPT_TRACKER
                                                                   : "LD_PRELOAD="},
        .descriptors = {{1, log.get()}, {2, log.get()}}});
    ASSERT_TRUE(logs("ready on the GPU"));
    const pid_t pid = job_->pid();
    gpu_job_ = {{{process_status(pid).value().id, host_->driver_thread(pid).get(),
                  host_->inventory().use_of(pid)}}};
  }
  void TearDown() override {
    job_.reset();
    remove_tree(root_);
  }

  static bool eventually(const std::function<bool()>& is_true) {
    for (const auto start = Clock::now(); seconds_since(start) < 30;) {
      if (is_true()) return true;
      std::this_thread::sleep_for(Duration(2));
    }
    return false;
  }
  bool logs(std::string_view text) const {
    return eventually(
        [&] { return read_text(root_ / "log").value_or("").find(text) != std::string::npos; });
  }
  bool job_is_intact() {
    job_->signal(SIGUSR1);
    return logs("check ") && logs("check passed");
  }
  bool uses_gpu() { return host_->inventory().gpus.at(0).users.contains(job_->pid()); }

  std::unique_ptr<GpuEngine> armed_engine() {
    auto engine = factory_->choose(GetParam().choice, gpu_job_, host_->inventory());
    factory_->arm(engine, GetParam().choice,
                  {.store = GetParam().to_store ? &store_ : nullptr,
                   .snapshot_id = "0123456789abcdef",
                   .late_store = GetParam().runs_on ? &store_ : nullptr},
                  host_->inventory());
    gpu_job_ = engine->job();
    return engine;
  }
  void checkpoint(GpuEngine& engine) {
    engine.lock(Duration(0));
    taken_ = engine.checkpoint(nullptr);
    chunks_.extents = store_.drain();
  }
  void bring_back(GpuEngine& engine) {
    if (!engine.external_streams().empty()) engine.prefetch(chunks_, taken_.streams, 8 * kMiB);
    engine.refill({.before_unlock = [&] {
      EXPECT_TRUE(eventually([&] { return engine.has_checked_all(); }));
    }});
    EXPECT_TRUE(engine.external_streams().empty());
  }

  const Path root_ = Path("/dev/shm") / ("ckpt-test-" + random_id());
  std::optional<Subprocess> job_;
  GpuJob gpu_job_;
  Monitor monitor_;
  Pipeline pipeline_{monitor_, 2};
  const std::shared_ptr<GpuHost> host_ = nvidia_host();
  const std::unique_ptr<EngineFactory> factory_ = make_engine_factory(*host_, pipeline_);
  StoredChunks chunks_{{}, std::make_unique<MemoryPack>()};
  ChunkStore store_{pipeline_, dynamic_cast<MemoryPack&>(*chunks_.records), Compression::kAlways};
  Checkpoint taken_;
};

TEST_P(Engines, ACheckpointFreesTheGpuAndARestoreBringsEveryByteBack) {
  const auto engine = armed_engine();
  checkpoint(*engine);
  engine->driver().expect_state(GpuState::kCheckpointed);
  EXPECT_FALSE(uses_gpu());
  bring_back(*engine);
  EXPECT_TRUE(uses_gpu());
  EXPECT_TRUE(job_is_intact());
}

TEST_P(Engines, ItSaysExactlyWhatIsOutsideTheJob) {
  const auto engine = armed_engine();
  EXPECT_TRUE(engine->external_streams().empty());
  checkpoint(*engine);
  std::uint64_t bytes = 0;
  std::uint64_t chunks = 0;
  for (const ExternalStream& stream : engine->external_streams()) {
    EXPECT_EQ(stream.bytes, taken_.streams.at(stream.stream).bytes);
    EXPECT_EQ(stream.snapshot_id, "0123456789abcdef");
    bytes += stream.bytes;
    chunks += stream.chunk_count;
  }
  EXPECT_EQ(chunks, chunks_.extents.size());
  EXPECT_EQ(bytes >= 40 * kMiB,
            GetParam().to_store && engine->image().can_stream() && !taken_.store_late_chunks);
  EXPECT_EQ(factory_->residue_in(job_->pid()).is_external, bytes > 0);
}

TEST_P(Engines, ItsStreamsAreCompleteOnceTheLateChunksAreSaved) {
  const auto engine = armed_engine();
  checkpoint(*engine);
  EXPECT_EQ(taken_.store_late_chunks != nullptr, GetParam().runs_on);
  engine->prefetch(chunks_, taken_.streams, 8 * kMiB);
  engine->restore({});
  engine->unlock();
  if (taken_.store_late_chunks) taken_.store_late_chunks(nullptr);
  EXPECT_FALSE(engine->device() != nullptr && engine->device()->has_late_chunks());
  std::vector<std::uint64_t> ends(taken_.streams.size());
  for (const Extent& extent : store_.drain())
    ends.at(extent.stream) = std::max(ends.at(extent.stream), extent.offset + extent.length);
  for (std::size_t i = 0; i < ends.size(); ++i) EXPECT_EQ(ends[i], taken_.streams[i].bytes);
}

TEST_P(Engines, AnotherEngineTakesOverAfterAnyStep) {
  for (int steps = 0; steps < 3; ++steps) {
    auto engine = armed_engine();
    if (steps == 1) engine->lock(Duration(0));
    if (steps == 2) checkpoint(*engine);
    engine.reset();
    engine = factory_->adopt(gpu_job_);
    engine->image().finish_checkpoint(engine->driver(), store_);
    bring_back(*engine);
  }
  EXPECT_TRUE(job_is_intact());
}

TEST_P(Engines, GpuWorkThatOutlastsTheTimeoutLeavesTheJobUnharmed) {
  const auto engine = armed_engine();
  replace_text(root_ / "busy", "1");
  EXPECT_THROW(engine->lock(Duration(50)), Error);
  remove_tree(root_ / "busy");
  bring_back(*engine);
  EXPECT_TRUE(job_is_intact());
}

TEST_P(Engines, ARestoreWithoutRoomIsRefusedAndCanBeRepeated) {
  checkpoint(*armed_engine());
  replace_text(root_ / "occupied", std::to_string(16 * kGiB - 30 * kMiB));
  EXPECT_THROW(bring_back(*factory_->adopt(gpu_job_)), Error);
  remove_tree(root_ / "occupied");
  bring_back(*factory_->adopt(gpu_job_));
  EXPECT_TRUE(job_is_intact());
}

TEST_P(Engines, AProcessThatHasDiedIsPassedOverAndReported) {
  checkpoint(*armed_engine());
  job_->kill();
  const auto engine = factory_->adopt(gpu_job_);
  EXPECT_TRUE(engine->external_streams().empty());
  engine->restore({});
  engine->unlock();
  EXPECT_THROW(engine->driver().expect_state(GpuState::kRunning), Error);
}

class TrackedMemory : public Engines {};

TEST_P(TrackedMemory, LeavesTheGpuAndComesBackWithoutAStepOfTheDriver) {
  DeviceMover mover(pipeline_, gpu_job_);
  const CudaProcess& process = gpu_job_.processes.at(0);
  mover.arm({});
  // The simulated GPU has no work under way.
  mover.pause(
      Duration(0), [](Duration /*patience*/) { return true; }, [&] { mover.resume(); });
  mover.evict(nullptr);
  EXPECT_GE(mover.evicted(process, process.memory.at(0)).absent, 40 * kMiB);
  EXPECT_EQ(host_->state(job_->pid()).get(), GpuState::kRunning);
  Blockers unpreemptible;
  mover.bring_back(mover.paused(), nullptr, unpreemptible);
  mover.resume();
  mover.disarm();
  EXPECT_TRUE(unpreemptible.empty());
  EXPECT_TRUE(job_is_intact());
}

TEST_P(TrackedMemory, WaitsOnTheGpuOrLeavesBesideTheDriverAsTheFreeMemoryAllows) {
  const auto estimate = [&](std::uint64_t free_bytes) {
    Inventory inventory = host_->inventory();
    inventory.gpus.at(0).free_bytes = free_bytes;
    return DeviceMover(pipeline_, gpu_job_).estimate_late_chunks(inventory);
  };
  EXPECT_GE(estimate(8 * kGiB).shadow_bytes, 40 * kMiB);
  EXPECT_EQ(estimate(8 * kGiB).side_bytes, 0U);
  EXPECT_EQ(estimate(640 * kMiB).shadow_bytes, 0U);
  EXPECT_GE(estimate(640 * kMiB).side_bytes, 40 * kMiB);
  EXPECT_EQ(estimate(100 * kMiB).side_bytes, 0U);
  gpu_job_.processes.push_back({.stream = 1});
  EXPECT_EQ(estimate(8 * kGiB).shadow_bytes, 0U);
  EXPECT_GE(estimate(8 * kGiB).side_bytes, 40 * kMiB);
}

INSTANTIATE_TEST_SUITE_P(, TrackedMemory, testing::Values(Case{"Alone", EngineChoice::kDevice}),
                         [](const auto& test) { return test.param.name; });

INSTANTIATE_TEST_SUITE_P(, Engines,
                         testing::Values(Case{"Driver", EngineChoice::kDriver, true},
                                         Case{"StreamToAStore", EngineChoice::kStream, true},
                                         Case{"StreamToRam", EngineChoice::kStream, false},
                                         Case{"DeviceToAStore", EngineChoice::kDevice, true},
                                         Case{"DeviceToRam", EngineChoice::kDevice, false},
                                         Case{"DeviceHeld", EngineChoice::kDevice, true, true}),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace ckpt

int main(int argc, char** argv) {
  if (const auto status = ckpt::run_as_holder()) return *status;
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
