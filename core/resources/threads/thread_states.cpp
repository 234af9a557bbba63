// What core/probe learns of each thread, and only the thread itself can set again.

#include <fmt/ranges.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include <thread>

#include "core/base/log.h"
#include "core/os/tracee.h"
#include "core/probe/borrowed_thread.h"
#include "core/probe/report.h"
#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace thread_states {

using probe::BorrowedThread;

// It keeps other programs off the cores of a thread, as a guard against their spying.
void check_core_scheduling(const SaveCheck& check, const ProcessStatus& process) {
  for (const pid_t thread : threads_of(process.id.pid)) {
    std::uint64_t cookie = 0;
    if (::prctl(PR_SCHED_CORE, PR_SCHED_CORE_GET, thread, 0, &cookie) != 0 || cookie == 0) continue;
    return check.blockers.add(
        {process.id.pid,
         fmt::format("process {} uses core scheduling, and would come back without it",
                     process.id.pid),
         "Accept that, and have it set again after the restore.", ErrorId::kCoreScheduling,
         Blocker::Weight::kDiffers});
  }
}

void check_frozen(const SaveCheck& check) {
  for (const pid_t thread : check.resources.probed_threads.with_keys) {
    check.blockers.add(
        {0, fmt::format("thread {} has keys in a keyring of its own, which would be lost", thread),
         "Have the job keep them in the user's keyring.", ErrorId::kKeyring,
         Blocker::Weight::kDiffers});
  }
  for (const pid_t thread : check.resources.probed_threads.with_landlock) {
    check.blockers.add({0,
                        fmt::format("thread {} would come back without its Landlock rules, which "
                                    "the kernel does not show",
                                    thread),
                        "Have the job apply them after the restore.", ErrorId::kLandlock,
                        Blocker::Weight::kDiffers});
  }
}

// What only the slow /proc/PID/smaps tells of the frozen process's areas.
void describe_areas(pid_t pid, ThreadState& state) {
  constexpr std::string_view kKeyLabel = "ProtectionKey:";
  const std::vector<MemoryRegion> map = memory_map_of(pid);
  const std::string details = read_text(proc_path(pid, "smaps")).value_or("");
  auto next = map.begin();
  int key = 0;
  for (const std::string_view line : split(details, "\n")) {
    if (line.starts_with(kKeyLabel))
      key = static_cast<int>(leading_number(line.substr(kKeyLabel.size())).value_or(0));
    // An area's last line.
    if (!line.starts_with("VmFlags:") || next == map.end()) continue;
    const MemoryRegion& region = *next++;
    const auto may = [&](char what, int flag) {
      return region.permissions.find(what) != std::string::npos ? flag : 0;
    };
    if ((state.protection_keys >> key & 1) != 0) {
      state.keyed_ranges.push_back(
          {region.begin, region.end,
           may('r', PROT_READ) | may('w', PROT_WRITE) | may('x', PROT_EXEC), key});
    }
    if (line.find(" sl ") != line.npos) state.sealed_ranges.push_back({region.begin, region.end});
    if (line.find(" lf ") != line.npos)
      state.lazily_locked_ranges.push_back({region.begin, region.end});
  }
}

void describe(const JobResources& resources, Manifest& manifest) {
  std::map<pid_t, ThreadState> states = resources.probed_threads.states;
  for (const pid_t pid : resources.tree) {
    ThreadState& state = states[inner_id(pid)];
    if (state.protection_keys != 0 || resources.probed_threads.may_have_area_flags)
      describe_areas(pid, state);
  }
  for (auto& [thread, state] : states) {
    if (state != ThreadState())
      manifest.thread_states.emplace_back(std::move(state)).thread = thread;
  }
}

std::vector<int> missing_nodes(int policy, std::vector<int> nodes) {
  // Those count within whatever nodes there are.
  if ((policy & MPOL_F_RELATIVE_NODES) != 0) return {};
  probe::NodeMask allowed{};
  ::syscall(SYS_get_mempolicy, nullptr, allowed.data(), probe::kNodesMax, 0, MPOL_F_MEMS_ALLOWED);
  std::erase_if(nodes, [&](std::size_t node) {
    return node < probe::kNodesMax && (allowed[node / 64] >> node % 64 & 1U) != 0;
  });
  return nodes;
}

void check_restore(const RestoreCheck& check) {
  const auto warn_if_missing = [&](const char* whose, int policy, const std::vector<int>& nodes) {
    const std::vector<int> missing = missing_nodes(policy, nodes);
    if (missing.empty()) return;
    check.blockers.add({0,
                        fmt::format("the {} that took memory from NUMA node {} lose that "
                                    "policy, since this host or cpuset lacks it",
                                    whose, fmt::join(missing, ", ")),
                        "Run the restore under numactl, if their speed depends on it.",
                        ErrorId::kNodesMissing, Blocker::Weight::kWarns});
  };
  for (const ThreadState& state : check.manifest.thread_states) {
    warn_if_missing("threads", state.memory_policy, state.memory_nodes);
    for (const BoundRange& range : state.bound_ranges)
      warn_if_missing("mappings", range.policy, range.nodes);
  }
}

std::uint64_t word(int value) { return static_cast<std::uint64_t>(value); }

Error failure(long result, pid_t thread, const char* what) {
  return os_error(fmt::format("give thread {} its {}", thread, what), static_cast<int>(-result));
}

// A host that lacks one of these can still run the job.
void give_preferences(const ThreadState& state, pid_t id, BorrowedThread& thread) {
  const auto give = [&](const char* what, long number, std::array<std::uint64_t, 5> arguments) {
    const long result = thread.call(number, arguments);
    if (result < 0) log::note(failure(result, id, what).what());
  };
  const auto pass_nodes = [&](int policy, const std::vector<int>& nodes) {
    if (policy == 0 || !missing_nodes(policy, nodes).empty()) return false;
    BorrowedThread::Scratch mask{};
    for (const std::size_t node : nodes) {
      if (node < probe::kNodesMax) mask[node / 64] |= std::uint64_t{1} << node % 64;
    }
    thread.write_scratch(mask);
    return true;
  };
  if (pass_nodes(state.memory_policy, state.memory_nodes)) {
    give("memory policy", SYS_set_mempolicy,
         {word(state.memory_policy), thread.scratch(), probe::kNodesMax + 1});
  }
  for (const auto& [begin, end, policy, nodes] : state.bound_ranges) {
    if (!pass_nodes(policy, nodes)) continue;
    give("policy for a mapping", SYS_mbind,
         {begin, end - begin, word(policy), thread.scratch(), probe::kNodesMax + 1});
  }
  for (const auto& [control, value] : {std::pair(PR_SPEC_STORE_BYPASS, state.store_bypass),
                                       std::pair(PR_SPEC_INDIRECT_BRANCH, state.indirect_branch)}) {
    if (value != 0)
      give("ban on speculation", SYS_prctl, {PR_SET_SPECULATION_CTRL, word(control), word(value)});
  }
  if (state.memory_error_rule != PR_MCE_KILL_DEFAULT) {
    give("rule for memory errors", SYS_prctl,
         {PR_MCE_KILL, PR_MCE_KILL_SET, word(state.memory_error_rule)});
  }
  if (state.traps_cycle_counter)
    give("ban on the cycle counter", SYS_prctl, {PR_SET_TSC, PR_TSC_SIGSEGV});
  for (const auto& [begin, end] : state.lazily_locked_ranges)
    give("lock on a mapping", SYS_mlock2, {begin, end - begin, MLOCK_ONFAULT});
  constexpr long kSeal = 462;  // SYS_mseal, from Linux 6.10
  for (const auto& [begin, end] : state.sealed_ranges)
    give("seal on a mapping", kSeal, {begin, end - begin});
  if (state.future_locks != 0) give("lock on new pages", SYS_mlockall, {word(state.future_locks)});
  if (state.merges_pages) give("merging of pages", SYS_prctl, {probe::kSetPageMerging, 1});
  if (state.write_execute_rule != 0) {
    give("ban on writable code", SYS_prctl,
         {probe::kSetWriteExecuteRule, word(state.write_execute_rule)});
  }
}

// The kernel has no room for a thread's tiles until the thread has used them.
void use_tiles_once(const Tracee& tracee, std::uint64_t instruction) {
  // ldtilecfg (%rdi); tilezero %tmm0; syscall
  constexpr std::string_view kCode("\xc4\xe2\x78\x49\x07\xc4\xe2\x7b\x49\xc0\x0f\x05\0\0\0\0", 16);
  const pid_t id = tracee.id();
  const long page = BorrowedThread(id, instruction)
                        .call(SYS_mmap, {0, probe::kPageBytes, PROT_READ | PROT_EXEC,
                                         MAP_PRIVATE | MAP_ANONYMOUS, ~std::uint64_t{0}});
  if (page < 0) throw failure(page, id, "AMX tiles");
  const auto code = static_cast<std::uint64_t>(page);
  for (const std::size_t at : {0, 8})
    probe::trace(PTRACE_POKETEXT, id, code + at, load<long>(text_bytes(kCode.substr(at))));
  {
    BorrowedThread thread(id, code);
    // Palette 1, and one tile of one row of four bytes.
    thread.write_scratch({1, 0, 4, 0, 0, 0, 1});
    thread.call(SYS_getpid, {thread.scratch()});
  }
  BorrowedThread(id, instruction).call(SYS_munmap, {code, probe::kPageBytes});
}

// The kernel hands out the lowest free key, so those in between are taken and given back.
void give_protection_keys(const ThreadState& state, pid_t id, BorrowedThread& thread) {
  const auto must = [&](long result) {
    if (result < 0) throw failure(result, id, "protection keys");
    return static_cast<unsigned>(result);
  };
  const std::uint64_t wanted = word(state.protection_keys);
  std::uint64_t taken = 0;
  while ((wanted & ~taken) != 0) taken |= std::uint64_t{1} << must(thread.call(SYS_pkey_alloc, {}));
  for (unsigned key = 1; key < probe::kProtectionKeysMax; ++key) {
    if (((taken & ~wanted) >> key & 1U) != 0) must(thread.call(SYS_pkey_free, {key}));
  }
  for (const KeyedRange& range : state.keyed_ranges) {
    must(thread.call(SYS_pkey_mprotect, {range.begin, range.end - range.begin,
                                         word(range.protection), word(range.key)}));
  }
}

// CRIU's SIGSTOP may still be pending. A borrowed thread would keep it from the other threads.
void wait_for_stop(pid_t thread) {
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(5);
  while (status_or_blank(thread).state == 'R' && Clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::microseconds(100));
}

void give_state(const ThreadState& state, pid_t id) {
  wait_for_stop(id);
  const Tracee tracee(id, Tracee::Fate::kDiesWithUs);
  const std::uint64_t instruction = probe::find_system_call(id);
  std::vector<std::uint64_t> registers(probe::kRegisterBytesMax / sizeof(std::uint64_t));
  iovec buffer{registers.data(), probe::kRegisterBytesMax};
  tracee.request(PTRACE_GETREGSET, NT_X86_XSTATE, &buffer);
  {
    BorrowedThread thread(id, instruction);
    if (state.may_use_amx) {
      const long result = thread.call(SYS_arch_prctl, {probe::kPermitFeature, probe::kTileData});
      if (result < 0) throw failure(result, id, "permission to use AMX");
    }
    give_protection_keys(state, id, thread);
    give_preferences(state, id, thread);
  }
  std::copy_n(state.registers.begin(), std::min(state.registers.size(), registers.size()),
              registers.begin());
  if ((registers[probe::kFeaturesInUseAt / sizeof(std::uint64_t)] >> probe::kTileData & 1U) != 0)
    use_tiles_once(tracee, instruction);
  // Taking a key also changes the thread's rights to it, which are in a register.
  tracee.request(PTRACE_SETREGSET, NT_X86_XSTATE, &buffer);
}

void finish_restore(const RestoreScope& scope, const BuiltJob& job) {
  const Manifest& manifest = scope.manifest;
  if (manifest.thread_states.empty()) return;
  PidMap threads = restored_threads(manifest, job.pids);
  // Other threads need the main thread's permission, and may have lower IDs.
  for (const bool permits : {true, false}) {
    for (const ThreadState& state : manifest.thread_states) {
      if (state.may_use_amx == permits && threads.contains(state.thread))
        give_state(state, threads[state.thread]);
    }
  }
}

}  // namespace thread_states

const Kind kThreadStates = {.check_process = thread_states::check_core_scheduling,
                            .check_queues = thread_states::check_frozen,
                            .describe = thread_states::describe,
                            .check_restore = thread_states::check_restore,
                            .finish_restore = thread_states::finish_restore};

}  // namespace ckpt::kinds
