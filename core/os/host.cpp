#include "core/os/host.h"

#include <fmt/core.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>

#include "core/base/error.h"
#include "core/base/units.h"
#include "core/os/freezer.h"
#include "core/os/procfs.h"

namespace ckpt {
namespace {

// The process's cgroup for `controller` and its ancestors, in cgroup version 1 or 2.
std::vector<Path> cgroup_directories(pid_t pid, std::string_view controller, const Path& root) {
  std::vector<Path> directories;
  for (const std::string_view line : lines_of(root / fmt::format("proc/{}/cgroup", pid))) {
    const std::size_t first = line.find(':');
    const std::size_t second = line.find(':', first + 1);
    if (second == std::string_view::npos) continue;
    const std::string_view names = line.substr(first + 1, second - first - 1);
    if (!names.empty() && std::ranges::count(split(names, ","), controller) == 0) continue;
    directories.push_back(root / "sys/fs/cgroup" / names);
    for (const std::string_view name : split(line.substr(second + 1), "/")) {
      directories.push_back(directories.back() / name);
    }
  }
  return directories;
}

std::optional<cpu_set_t> cpus_listed_in(const Path& file) {
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  for (const std::string_view range : lines_of(file, ",\n")) {
    const std::uint64_t last = leading_number(range.substr(range.find('-') + 1)).value_or(0);
    for (auto cpu = leading_number(range).value_or(1); cpu <= last && cpu < CPU_SETSIZE; ++cpu) {
      CPU_SET(cpu, &cpus);
    }
  }
  if (CPU_COUNT(&cpus) == 0) return std::nullopt;
  return cpus;
}

// What is left under one cgroup's limit, counting its page cache as free.
std::optional<std::uint64_t> room_in_cgroup(const Path& directory) {
  const bool version_1 = ::access((directory / "memory.limit_in_bytes").c_str(), F_OK) == 0;
  const auto limit = number_in(directory / (version_1 ? "memory.limit_in_bytes" : "memory.max"));
  const auto used = number_in(directory / (version_1 ? "memory.usage_in_bytes" : "memory.current"));
  if (!limit || !used) return std::nullopt;
  std::uint64_t cache = 0;
  for (const std::string name : {"inactive_file", "active_file"}) {
    cache +=
        keyed_number(directory / "memory.stat", version_1 ? "total_" + name : name).value_or(0);
  }
  return minus_or_zero(*limit, minus_or_zero(*used, cache));
}

std::optional<std::uint64_t> cores_in_cgroup(const Path& directory) {
  const auto fields = lines_of(directory / "cpu.max", " \n");
  const bool version_2 = fields.size() == 2;
  const auto quota =
      version_2 ? leading_number(fields[0]) : number_in(directory / "cpu.cfs_quota_us");
  const auto period =
      version_2 ? leading_number(fields[1]) : number_in(directory / "cpu.cfs_period_us");
  if (!quota || period.value_or(0) == 0) return std::nullopt;
  return round_up(*quota, *period) / *period;
}

// Whether a program may have chosen its code by this flag. Most flags concern only the kernel.
bool is_instruction_set(std::string_view flag) {
  const auto prefixes = split(
      "abm adx aes amx apx avx bmi clflushopt clwb cx16 f16c fma fsgsbase gfni movbe movdir "
      "pclmulqdq popcnt rdpid rdrand rdseed rdtscp rtm serialize sha sse ssse vaes vpclmulqdq "
      "waitpkg xsavec",
      " ");
  return std::ranges::any_of(prefixes,
                             [&](std::string_view prefix) { return flag.starts_with(prefix); });
}

}  // namespace

HostInfo describe_host() {
  utsname names{};
  ::uname(&names);
  HostInfo host{.name = names.nodename, .kernel = names.release};
  host.cpu = keyed_value("/proc/cpuinfo", "model name").value_or("");
  const std::string flags = keyed_value("/proc/cpuinfo", "flags").value_or("");
  for (const std::string_view flag : split(flags, " ")) {
    if (is_instruction_set(flag)) host.cpu_features.emplace_back(flag);
  }
  return host;
}

unsigned usable_cores(pid_t pid, const Path& root) {
  cpu_set_t mask;
  std::uint64_t cores = ::sched_getaffinity(pid, sizeof mask, &mask) == 0
                            ? CPU_COUNT(&mask)
                            : ::sysconf(_SC_NPROCESSORS_ONLN);
  for (const Path& directory : cgroup_directories(pid, "cpu", root)) {
    cores = std::min(cores, cores_in_cgroup(directory).value_or(cores));
  }
  return static_cast<unsigned>(std::max<std::uint64_t>(cores, 1));
}

bool is_frozen(pid_t pid) {
  return std::ranges::any_of(cgroup_directories(pid, "freezer", "/"), is_set_frozen);
}

std::uint64_t free_memory(pid_t pid, const Path& root) {
  std::uint64_t room = keyed_number(root / "proc/meminfo", "MemAvailable").value_or(0) * kKiB;
  for (const Path& directory : cgroup_directories(pid, "memory", root)) {
    room = std::min(room, room_in_cgroup(directory).value_or(room));
  }
  return room;
}

void require_memory(std::uint64_t bytes, const std::string& purpose) {
  const std::uint64_t room = free_memory(::getpid());
  if (bytes <= room) return;
  throw Error(Outcome::kRefused,
              fmt::format("ckpt needs {} of RAM for {}, and the host or its cgroup has {} free",
                          format_size(bytes), purpose, format_size(room)),
              "Raise the memory limit, or run ckpt outside that cgroup.", ErrorId::kNoMemory);
}

std::uint64_t spare_memory(pid_t pid, const Path& root) {
  const std::uint64_t room = free_memory(pid, root);
  // Others allocate too, and the figures are estimates.
  return minus_or_zero(room, std::max(room / 10, 64 * kMiB));
}

std::uint64_t out_of_memory_kills() { return keyed_number("/proc/vmstat", "oom_kill").value_or(0); }

std::uint64_t resident_memory(pid_t pid) {
  std::uint64_t total = 0;
  for (const char* key : {"RssAnon", "RssShmem", "VmSwap"}) {
    total += keyed_number(proc_path(pid, "status"), key).value_or(0) * kKiB;
  }
  return total;
}

std::optional<cpu_set_t> cpus_near_device(const std::string& bus_id, const Path& root) {
  const Path nodes = root / "sys/devices/system/node";
  const auto node = number_in(root / "sys/bus/pci/devices" / bus_id / "numa_node");
  if (!node || read_text(nodes / "online").value_or("").find_first_of("-,") == std::string::npos) {
    return std::nullopt;
  }
  return cpus_listed_in(nodes / fmt::format("node{}/cpulist", *node));
}

std::optional<cpu_set_t> cpuset_of(pid_t pid) {
  std::optional<cpu_set_t> innermost;
  for (const Path& directory : cgroup_directories(pid, "cpuset", "/")) {
    for (const char* name : {"cpuset.effective_cpus", "cpuset.cpus.effective"}) {
      if (const auto cpus = cpus_listed_in(directory / name)) innermost = cpus;
    }
  }
  return innermost;
}

}  // namespace ckpt
