#include "core/criu/thread_probe.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>

#include "core/base/error.h"
#include "core/os/procfs.h"
#include "core/probe/report.h"

namespace ckpt {

// The probe's shared object, which ckpt_embed() makes part of this program.
Bytes probe_library();

namespace {

constexpr int kLibraryDescriptor = 3;

std::vector<int> nodes_in(const probe::NodeMask& mask) {
  std::vector<int> nodes;
  for (std::size_t node = 0; node < probe::kNodesMax; ++node) {
    if ((mask[node / 64] >> node % 64 & 1U) != 0) nodes.push_back(static_cast<int>(node));
  }
  return nodes;
}

ThreadState state_of(const probe::Thread& facts, Bytes registers) {
  ThreadState state{.memory_policy = facts.memory_policy,
                    .memory_nodes = nodes_in(facts.memory_nodes),
                    .store_bypass = facts.store_bypass,
                    .indirect_branch = facts.indirect_branch,
                    .memory_error_rule = facts.memory_error_rule,
                    .traps_cycle_counter = facts.traps_cycle_counter != 0,
                    .may_use_amx = (facts.permitted_features >> probe::kTileData & 1U) != 0,
                    .write_execute_rule = facts.write_execute_rule,
                    .merges_pages = facts.merges_pages != 0,
                    .future_locks = facts.future_locks,
                    .protection_keys = facts.protection_keys};
  for (; registers.size() >= sizeof(std::uint64_t); registers = registers.subspan(8))
    state.registers.push_back(load<std::uint64_t>(registers));
  return state;
}

}  // namespace

// By way of a memfd, since nothing may be run from a directory in /run on many hosts.
ThreadProbe::ThreadProbe(Path directory, bool is_outside)
    : directory_(std::move(directory)),
      is_outside_(is_outside),
      library_(::memfd_create("ckpt-probe", MFD_CLOEXEC)) {
  const std::string what = "ckpt's plugin for CRIU";
  const std::string target = fmt::format("/proc/self/fd/{}", kLibraryDescriptor);
  if (!library_ || ::symlink(target.c_str(), (directory_ / "probe.so").c_str()) != 0)
    throw os_error("create " + what, errno);
  write_all(library_.get(), probe_library(), what);
}

std::map<int, int> ThreadProbe::descriptors() const {
  return {{kLibraryDescriptor, library_.get()}};
}

ProbedThreads ThreadProbe::findings() const {
  const Path path = directory_ / probe::kReportName;
  const UniqueFd report = open_file(path, O_RDONLY);
  ProbedThreads found{.may_have_area_flags =
                          stat_of(directory_ / probe::kAreaFlagsHintName).st_size != 0};
  probe::Thread facts;
  while (read_up_to(report.get(), std::as_writable_bytes(std::span(&facts, 1)), path) != 0) {
    std::vector<std::byte> registers(facts.register_bytes);
    read_up_to(report.get(), registers, path);
    std::vector<probe::BoundArea> areas(facts.bound_areas);
    read_up_to(report.get(), std::as_writable_bytes(std::span(areas)), path);
    ThreadState state = state_of(facts, registers);
    for (const auto& [begin, end, policy, nodes] : areas)
      state.bound_ranges.push_back({begin, end, static_cast<int>(policy), nodes_in(nodes)});
    const pid_t id = is_outside_ ? inner_id(facts.id) : facts.id;
    if (state != ThreadState()) (found.states[id] = state).thread = id;
    if (facts.has_keys != 0) found.with_keys.push_back(id);
    if (facts.has_landlock != 0) found.with_landlock.push_back(id);
  }
  return found;
}

}  // namespace ckpt
