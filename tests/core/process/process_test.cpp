#include <fcntl.h>
#include <fmt/core.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include "core/criu/run.h"
#include "core/criu/pages.h"
#include "core/os/host.h"
#include "core/process/job_files.h"
#include "io/local_storage.h"
#include "tests/support/streams.h"

namespace ckpt {
namespace {

std::vector<int> members(const std::optional<cpu_set_t>& cpus) {
  std::vector<int> found;
  for (int cpu = 0; cpus && cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &*cpus)) found.push_back(cpu);
  }
  return found;
}

TEST(Numa, PicksTheGpusNodeOnlyWhereThereIsAChoice) {
  const Scratch root;
  root.put("sys/bus/pci/devices/0000:9a:00.0/numa_node", "1\n");
  root.put("sys/bus/pci/devices/0000:01:00.0/numa_node", "-1\n");
  root.put("sys/devices/system/node/node0/cpulist", "0-1,4-5\n");
  root.put("sys/devices/system/node/node1/cpulist", "2-3,6,70-71\n");
  root.put("sys/devices/system/node/online", "0-1\n");
  EXPECT_THAT(members(cpus_near_device("0000:9a:00.0", root.path())),
              testing::ElementsAre(2, 3, 6, 70, 71));
  EXPECT_FALSE(cpus_near_device("0000:01:00.0", root.path()));
  root.put("sys/devices/system/node/node1/cpulist", "\n");  // memory without CPUs
  EXPECT_FALSE(cpus_near_device("0000:9a:00.0", root.path()));
  root.put("sys/devices/system/node/node1/cpulist", "2\n");
  root.put("sys/devices/system/node/online", "1\n");
  EXPECT_FALSE(cpus_near_device("0000:9a:00.0", root.path()));
}

TEST(Cgroups, TheTightestAncestorCountsInBothVersions) {
  const std::string membership = fmt::format("proc/{}/cgroup", ::getpid());
  const Scratch two;
  two.put(membership, "0::/a/b\n");
  two.put("sys/fs/cgroup/a/cpu.max", "50000 100000\n");
  two.put("sys/fs/cgroup/a/b/cpu.max", "max 100000\n");
  two.put("sys/fs/cgroup/a/b/memory.max", "max\n");
  two.put("sys/fs/cgroup/a/memory.max", std::to_string(12 * kGiB));
  two.put("sys/fs/cgroup/a/memory.current", std::to_string(3 * kGiB));
  two.put("sys/fs/cgroup/a/memory.stat", fmt::format("anon 5\ninactive_file {}\n", kGiB));
  const Scratch one;
  one.put(membership, "4:memory:/a\n2:cpu,cpuacct:/a\n");
  one.put("sys/fs/cgroup/cpu,cpuacct/a/cpu.cfs_quota_us", "100000\n");
  one.put("sys/fs/cgroup/cpu,cpuacct/a/cpu.cfs_period_us", "100000\n");
  one.put("sys/fs/cgroup/memory/a/memory.limit_in_bytes", std::to_string(12 * kGiB));
  one.put("sys/fs/cgroup/memory/a/memory.usage_in_bytes", std::to_string(2 * kGiB));
  for (const Scratch* root : {&one, &two}) {
    EXPECT_EQ(usable_cores(::getpid(), root->path()), 1U);
    root->put("proc/meminfo", "MemAvailable:   104857600 kB\n");
    EXPECT_EQ(spare_memory(::getpid(), root->path()), 9 * kGiB);
    root->put("proc/meminfo", "MemAvailable:   1024 kB\n");
    EXPECT_EQ(spare_memory(::getpid(), root->path()), 0U);
  }
}

TEST(CriuLog, TheFirstRealErrorIsTheTellingOne) {
  EXPECT_EQ(telling_log_line("(0.1) Error (a.c:1): Can't setup RLIMIT_NOFILE\n"
                             "(0.1) Error (tun.c:85): tun: Unable to create tun: No such file\n"
                             "(0.2) Warn  (b.c:2): hmm\n"
                             "(0.3) Error (c.c:3): Can't dump file 5\n"
                             "(0.4) Error (d.c:4): Dumping FAILED.\n"),
            "Error (c.c:3): Can't dump file 5");
}

class MemoryPlanTest : public PipelineTest {
 protected:
  MemoryPlanTest() {
    LocalStorage storage(IoMode::kSync, monitor_, {});
    const Snapshot snapshot = storage.open(CKPT_GOLDEN_SNAPSHOT, Trust::kAnyOwner);
    for (std::uint32_t i = 0; i < snapshot.manifest.streams.size(); ++i) {
      const StreamInfo& stream = snapshot.manifest.streams[i];
      files_[stream.name] = load_all(*snapshot.chunks.records,
                                     extents_of_stream(snapshot.chunks.extents, i), stream.bytes);
    }
  }

  CriuFiles files_;
};

TEST_F(MemoryPlanTest, GivesEachPageToExactlyOneSide) {
  const MemoryPlan plan = plan_memory(files_);
  ASSERT_FALSE(plan.pages_files.empty());
  EXPECT_FALSE(plan.file_pages.empty());
  for (const auto& [name, division] : plan.pages_files) {
    std::vector<PageRun> runs = division.by_criu;
    runs.insert(runs.end(), division.by_ckpt.begin(), division.by_ckpt.end());
    std::sort(runs.begin(), runs.end(), [](auto a, auto b) { return a.offset < b.offset; });
    std::uint64_t end = 0;
    for (const PageRun& run : runs) EXPECT_EQ(run.offset, std::exchange(end, end + run.bytes));
    EXPECT_EQ(end, files_.at(name).size());
  }
  EXPECT_TRUE(plan_memory(files_).pages_files.empty()) << "CRIU still sees pages that ckpt took";
}

TEST_F(MemoryPlanTest, LeavesAllToCriuIfAPagemapHasAnUnknownField) {
  Data& pagemap = files_.lower_bound("pagemap-")->second;
  // {1: address, 2: pages, 4: flags, 9: unknown}
  for (const int byte : {8, 0, 0, 0, 0x08, 0, 0x10, 1, 0x20, 4, 0x48, 1})
    pagemap.push_back(std::byte(byte));
  const CriuFiles before = files_;
  EXPECT_TRUE(plan_memory(files_).pages_files.empty());
  EXPECT_TRUE(files_ == before);
}

TEST(JobFiles, AnOrdinaryUsersJobGetsNoFileThroughALink) {
  const Scratch scratch;
  scratch.put("secret", "");
  std::filesystem::create_symlink(scratch / "secret", scratch / "mine");
  const std::vector<HeldFile> held = find_held_files({::getpid()}, {});
  Monitor monitor;
  Pipeline pipeline(monitor, 1);
  Manifest manifest{.processes = {{.pid = 1, .uid = 1000}},
                    .needed_files = describe_needed_files(pipeline, held)};
  const auto restored = [&] { check_restored_files(manifest, {::getpid()}, "/none"); };
  EXPECT_EQ(failure_of(restored), "");

  manifest.needed_files = {{scratch / "mine"}};
  EXPECT_THAT(unusable_files(manifest, false).at(0).message, testing::HasSubstr("symbolic link"));
  manifest.needed_files = describe_needed_files(pipeline, held);
  const UniqueFd slipped_in = open_file(scratch / "mine", O_RDONLY);
  EXPECT_THAT(failure_of(restored), testing::HasSubstr("secret"));
}

}  // namespace
}  // namespace ckpt
