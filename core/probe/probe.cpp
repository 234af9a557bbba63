// See report.h. This may depend on libc alone.

#include <dirent.h>
#include <elf.h>
#include <linux/keyctl.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include <climits>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "core/probe/area_flags.h"
#include "core/probe/borrowed_thread.h"
#include "core/probe/empty_messages.h"
#include "core/probe/landlock.h"
#include "core/probe/memory_fork.h"
#include "core/probe/report.h"
#include "core/probe/socket_paths.h"
#include "core/probe/waits.h"

namespace ckpt::probe {
namespace {

using Registers = std::array<std::byte, kRegisterBytesMax>;

// Open from the start, since CRIU changes its directory and its namespaces as it works.
File report;
bool offers_forks = false;

// From /proc, which takes less of the pause than more calls. Returns its no_new_privs bit.
bool read_status(Thread& facts) {
  bool is_confined = false;
  const File file(std::fopen(proc_file(facts.id, "status").data(), "re"));
  for (std::array<char, 128> line{};
       file && std::fgets(line.data(), line.size(), file.get()) != nullptr;) {
    const auto is = [&](const char* text) { return std::strcmp(line.data(), text) == 0; };
    if (is("Speculation_Store_Bypass:\tthread mitigated\n")) facts.store_bypass = PR_SPEC_DISABLE;
    if (is("Speculation_Store_Bypass:\tthread force mitigated\n"))
      facts.store_bypass = PR_SPEC_FORCE_DISABLE;
    if (is("SpeculationIndirectBranch:\tconditional disabled\n"))
      facts.indirect_branch = PR_SPEC_DISABLE;
    if (is("SpeculationIndirectBranch:\tconditional force disabled\n"))
      facts.indirect_branch = PR_SPEC_FORCE_DISABLE;
    is_confined |= is("NoNewPrivs:\t1\n");
  }
  return is_confined;
}

// Such a thread could take our calls, or CRIU's, for its own, and be killed for them.
bool dispatches_system_calls(pid_t thread) {
  constexpr int kGetDispatch = 0x4211;  // PTRACE_GET_SYSCALL_USER_DISPATCH_CONFIG
  std::array<std::uint64_t, 4> config{};
  if (!trace(kGetDispatch, thread, sizeof config, &config) || config[0] == 0) return false;
  std::fprintf(stderr,
               "Error (ckpt's probe): thread %d handles system calls itself, which cannot be "
               "saved. Have it turn PR_SET_SYSCALL_USER_DISPATCH off for the save.\n",
               thread);
  return true;
}

bool has_keys(BorrowedThread& thread, long keyring) {
  return thread.call(SYS_keyctl, {KEYCTL_READ, static_cast<std::uint64_t>(keyring)}) > 0;
}

// Of the area at `address`, or with 0 of the thread.
std::int32_t memory_policy(BorrowedThread& thread, std::uint64_t address, NodeMask& nodes) {
  const std::uint64_t mode = thread.scratch() + sizeof(NodeMask);
  const std::uint64_t flags = address != 0 ? MPOL_F_ADDR : 0;
  if (thread.call(SYS_get_mempolicy, {mode, thread.scratch(), kNodesMax, address, flags}) != 0)
    return 0;
  const BorrowedThread::Scratch answer = thread.read_scratch();
  std::memcpy(&nodes, answer.data(), sizeof(NodeMask));
  return static_cast<std::int32_t>(answer.back());
}

// Each question lengthens the pause, so it leaves out the many areas of programs and libraries.
std::uint32_t report_bound_areas(BorrowedThread& thread, pid_t pid) {
  std::uint32_t count = 0;
  const File map(std::fopen(proc_file(pid, "maps").data(), "re"));
  for (std::array<char, PATH_MAX + 128> line{};
       map && std::fgets(line.data(), line.size(), map.get()) != nullptr;) {
    char* rest = line.data();
    BoundArea area{.begin = std::strtoull(rest, &rest, 16)};
    if (*rest != '-') continue;
    area.end = std::strtoull(rest + 1, &rest, 16);
    const bool is_shared = std::strlen(rest) > 4 && rest[4] == 's';
    if (!is_shared && std::strchr(rest, '/') != nullptr) continue;
    area.policy = memory_policy(thread, area.begin, area.nodes);
    if (area.policy != 0) count += std::fwrite(&area, sizeof area, 1, report.get());
  }
  return count;
}

void ask_of_thread(BorrowedThread& thread, Thread& facts) {
  facts.memory_policy = memory_policy(thread, 0, facts.memory_nodes);
  if (const long rule = thread.call(SYS_prctl, {PR_MCE_KILL_GET}); rule >= 0)
    facts.memory_error_rule = static_cast<std::int32_t>(rule);
  if (thread.call(SYS_prctl, {PR_GET_TSC, thread.scratch()}) == 0 &&
      static_cast<std::int32_t>(thread.read_scratch()[0]) == PR_TSC_SIGSEGV)
    facts.traps_cycle_counter = 1;
  if (has_keys(thread, KEY_SPEC_THREAD_KEYRING)) facts.has_keys = 1;
}

// The kernel does not tell, but a new page shows it.
std::int32_t future_locks_of(BorrowedThread& thread) {
  const long mapped =
      thread.call(SYS_mmap, {0, kPageBytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS});
  if (mapped < 0) return mapped == -EAGAIN ? MCL_FUTURE : 0;
  const auto page = static_cast<std::uint64_t>(mapped);
  std::int32_t flags = 0;
  if (thread.call(SYS_madvise, {page, kPageBytes, MADV_DONTNEED}) == -EINVAL) {
    thread.call(SYS_mincore, {page, kPageBytes, thread.scratch()});
    flags = MCL_FUTURE | ((thread.read_scratch()[0] & 1U) != 0 ? 0 : MCL_ONFAULT);
  }
  thread.call(SYS_munmap, {page, kPageBytes});
  return flags;
}

// The kernel checks a key before it finds that no process has memory at this address.
std::int32_t protection_keys_of(BorrowedThread& thread) {
  constexpr std::uint64_t kNowhere = std::uint64_t{1} << 62U;
  std::int32_t keys = 0;
  for (unsigned key = 1; key < kProtectionKeysMax; ++key) {
    if (thread.call(SYS_pkey_mprotect, {kNowhere, kPageBytes, PROT_NONE, key}) == -ENOMEM)
      keys |= 1 << key;
  }
  return keys;
}

void ask_of_process(BorrowedThread& thread, Thread& facts) {
  const auto setting = [&](std::uint64_t option) {
    const long value = thread.call(SYS_prctl, {option});
    return static_cast<std::int32_t>(value > 0 ? value : 0);
  };
  if (thread.call(SYS_arch_prctl, {kGetPermittedFeatures, thread.scratch()}) == 0)
    facts.permitted_features = thread.read_scratch()[0];
  facts.write_execute_rule = setting(kGetWriteExecuteRule);
  facts.merges_pages = setting(kGetPageMerging);
  facts.future_locks = future_locks_of(thread);
  facts.protection_keys = protection_keys_of(thread);
  if (has_keys(thread, KEY_SPEC_PROCESS_KEYRING)) facts.has_keys = 1;
}

// Returns their size, or 0 if CRIU keeps them all.
std::uint32_t read_registers(pid_t thread, Registers& registers) {
  iovec buffer{registers.data(), registers.size()};
  if (!trace(PTRACE_GETREGSET, thread, long{NT_X86_XSTATE}, &buffer)) return 0;
  std::uint64_t features = 0;
  std::memcpy(&features, &registers[kFeaturesInUseAt], sizeof features);
  return (features & ~kFeaturesThatCriuKeeps) != 0 ? static_cast<std::uint32_t>(buffer.iov_len) : 0;
}

int diverted_ioctl(int fd, unsigned long request, void* argument) {
  notice_socket_file(fd, request);
  return ioctl_with_pages_hidden(fd, request, argument);
}

int start(int /*stage*/) {
  // CRIU is about to enter the job, which its death could kill. ckpt cancels it by other means.
  for (const int signal : {SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2})
    static_cast<void>(std::signal(signal, SIG_IGN));
  const bool is_diverted = divert("ioctl", reinterpret_cast<void*>(diverted_ioctl));
  divert("readlink", reinterpret_cast<void*>(readlink_with_name));
  divert("recvmsg", reinterpret_cast<void*>(recvmsg_with_mark));
  offers_forks = std::getenv(kForkVariable) != nullptr && is_diverted;
  report.reset(std::fopen(kReportName, "w+e"));
  return report && watch_area_flags() ? 0 : -1;
}

// CRIU is about to freeze the process.
int notice_waits(int pid) {
  const std::unique_ptr<DIR, Closer> threads(::opendir(proc_file(pid, "task").data()));
  while (const dirent* entry = threads ? ::readdir(threads.get()) : nullptr) {
    if (const long id = std::strtol(entry->d_name, nullptr, 10))
      Wait::notice(static_cast<pid_t>(id));
  }
  return 0;
}

// CRIU has frozen the job, and not yet changed it.
int examine(int pid) {
  const std::uint64_t instruction = find_system_call(pid);
  const std::unique_ptr<DIR, Closer> threads(::opendir(proc_file(pid, "task").data()));
  if (!threads) return -1;
  Registers registers{};
  bool is_main_confined = false;
  // The main thread comes first.
  while (const dirent* entry = ::readdir(threads.get())) {
    Thread facts{.id = static_cast<pid_t>(std::strtol(entry->d_name, nullptr, 10))};
    if (facts.id == 0) continue;
    if (dispatches_system_calls(facts.id)) return -1;
    Wait::make_restartable(facts.id);
    facts.register_bytes = read_registers(facts.id, registers);
    const bool is_confined = read_status(facts);
    BorrowedThread thread(facts.id, instruction);
    ask_of_thread(thread, facts);
    if (facts.id == pid) ask_of_process(thread, facts);
    // That is too slow to ask of every thread. Users of Landlock set this bit first.
    if (is_confined && !is_main_confined && has_landlock(thread, pid, instruction))
      facts.has_landlock = 1;
    if (facts.id == pid) is_main_confined = is_confined;
    const long place = std::ftell(report.get());
    std::fwrite(&facts, sizeof facts, 1, report.get());
    std::fwrite(registers.data(), 1, facts.register_bytes, report.get());
    if (facts.id != pid || (facts.bound_areas = report_bound_areas(thread, pid)) == 0) continue;
    if (std::fseek(report.get(), place, SEEK_SET) != 0) return -1;
    std::fwrite(&facts, sizeof facts, 1, report.get());
    if (std::fseek(report.get(), 0, SEEK_END) != 0) return -1;
  }
  if (offers_forks && !offer_fork(pid, instruction)) return -1;
  if (std::fflush(report.get()) == 0 && std::ferror(report.get()) == 0) return 0;
  std::perror("Error (ckpt's probe): cannot write its report");
  return -1;
}

// CRIU is about to let the job go. It has cleared the tiles of each main thread, whose next
// instruction for them would be fatal.
void put_back_registers(int /*stage*/, int /*result*/) {
  Wait::put_all_back();
  if (std::fseek(report.get(), 0, SEEK_SET) != 0) return;
  Registers registers{};
  for (Thread facts; std::fread(&facts, sizeof facts, 1, report.get()) == 1;) {
    iovec buffer{registers.data(), facts.register_bytes};
    if (std::fread(registers.data(), facts.register_bytes, 1, report.get()) == 1)
      trace(PTRACE_SETREGSET, facts.id, long{NT_X86_XSTATE}, &buffer);
    const auto areas = static_cast<long>(facts.bound_areas * sizeof(BoundArea));
    if (std::fseek(report.get(), areas, SEEK_CUR) != 0) return;
  }
}

}  // namespace

/// CRIU's cr_plugin_desc_t, up to the hook CHECKPOINT_DEVICES.
struct Plugin {
  const char* name = "ckpt-probe";
  int (*init)(int) = start;
  void (*exit)(int, int) = put_back_registers;
  unsigned version = 0x200;
  unsigned hooks = 12;
  std::array<void*, 10> unused_hooks{};
  int (*pause_devices)(int) = notice_waits;
  int (*checkpoint_devices)(int) = examine;
};

}  // namespace ckpt::probe

extern "C" {
[[gnu::visibility("default")]] ckpt::probe::Plugin CR_PLUGIN_DESC;
}
