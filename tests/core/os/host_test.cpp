#include "core/os/host.h"

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include "tests/support/data.h"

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

}  // namespace
}  // namespace ckpt
