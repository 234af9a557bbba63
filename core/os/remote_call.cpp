#include "core/os/remote_call.h"

#include <cpuid.h>
#include <elf.h>
#include <fmt/core.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <mutex>

#include "core/base/error.h"

namespace ckpt {
namespace {

constexpr std::chrono::seconds kCallTimeout(60);
constexpr std::uint64_t kRedZoneBytes = 128;
constexpr std::uint64_t kSyscallInstructionBytes = 2;
// mov $SYS_rt_sigreturn, %rax; syscall
constexpr std::string_view kSigreturnCode("\x48\xc7\xc0\x0f\x00\x00\x00\x0f\x05", 9);
// syscall; ret
constexpr std::string_view kSyscallCode = "\x0f\x05\xc3";

// The kernel's struct rt_sigframe, up to the part that rt_sigreturn reads.
struct SignalFrame {
  std::uint64_t return_address = 0;
  std::uint64_t flags = 0x7;  // UC_FP_XSTATE | UC_SIGCONTEXT_SS | UC_STRICT_RESTORE_SS
  std::uint64_t link = 0;
  // An invalid request, which rt_sigreturn ignores: the alternate stack stays as it is.
  stack_t alternate_stack{.ss_flags = SS_ONSTACK | SS_DISABLE};
  sigcontext context{};
  std::uint64_t blocked_signals = 0;
  siginfo_t unused{};
};

// The address of `code` somewhere in the process's executable memory, or 0.
std::uint64_t find_code(pid_t pid, const std::vector<MemoryRegion>& map, std::string_view code) {
  std::string block(256 * kKiB, '\0');
  for (const MemoryRegion& region : map) {
    if (region.permissions != "r-xp" || !region.path.starts_with('/')) continue;
    for (std::uint64_t at = region.begin; at + code.size() < region.end;) {
      const auto part = std::span(block).first(std::min(block.size(), region.end - at));
      read_remote(pid, at, std::as_writable_bytes(part));
      const std::size_t found = std::string_view(part.data(), part.size()).find(code);
      if (found != std::string_view::npos) return at + found;
      at += part.size() - code.size();
    }
  }
  return 0;
}

std::vector<MemoryRegion> c_libraries_in(const std::vector<MemoryRegion>& map) {
  std::vector<MemoryRegion> found;
  for (const char* name : {"libc.so", "libc-2", "libdl.so", "libdl-2"}) {
    for (const MemoryRegion& library : libraries_named(map, name)) found.push_back(library);
  }
  return found;
}

bool has_code_at(pid_t pid, std::uint64_t address, std::string_view code) {
  std::string found(code.size(), '\0');
  return try_read_remote(pid, address, std::as_writable_bytes(std::span(found))) && found == code;
}

// The addresses of kSigreturnCode and kSyscallCode, or 0.
std::pair<std::uint64_t, std::uint64_t> find_return_code(pid_t pid) {
  // A command calls into a job several times, and reading a big job's map takes milliseconds.
  static std::mutex mutex;
  static std::map<pid_t, std::pair<std::uint64_t, std::uint64_t>> earlier;
  const std::lock_guard lock(mutex);
  auto& found = earlier[pid];
  if (has_code_at(pid, found.first, kSigreturnCode) && has_code_at(pid, found.second, kSyscallCode))
    return found;
  // libc has both pieces of code, and is never unloaded.
  std::vector<MemoryRegion> map = memory_map_of(pid);
  const std::vector<MemoryRegion> libraries = c_libraries_in(map);
  std::stable_partition(map.begin(), map.end(), [&](const MemoryRegion& region) {
    return !libraries.empty() && region.path == libraries[0].path;
  });
  return found = {find_code(pid, map, kSigreturnCode), find_code(pid, map, kSyscallCode)};
}

// EAX and EBX of CPUID's leaf on the XSAVE area. In a virtual machine each question is slow.
std::pair<std::uint32_t, std::uint32_t> xsave_leaf(unsigned number) {
  static const auto kLeaves = [] {
    std::array<std::pair<std::uint32_t, std::uint32_t>, 64> leaves{};
    unsigned other = 0;
    for (unsigned i = 0; i < leaves.size(); ++i)
      __get_cpuid_count(0xd, i, &leaves[i].first, &leaves[i].second, &other, &other);
    return leaves;
  }();
  return kLeaves.at(number);
}

// With every feature that the kernel has turned on.
std::uint32_t xsave_bytes() { return xsave_leaf(0).second; }

std::uint32_t end_of_feature(unsigned feature) {
  const auto [size, offset] = xsave_leaf(feature);
  return offset + size;
}

// The thread's vector registers, dressed as the kernel saves them in a signal frame.
std::vector<std::byte> extended_state_of(const Tracee& thread) {
  constexpr std::size_t kSoftwareBytesAt = 464;
  constexpr std::size_t kFeaturesInUseAt = 512;
  std::vector<std::byte> state(64 * kKiB);
  iovec buffer{state.data(), state.size()};
  thread.request(PTRACE_GETREGSET, NT_X86_XSTATE, &buffer);

  // Only the features in use: the kernel refuses a frame with room for ones that the thread may
  // not use, as with AMX.
  const auto features = load<std::uint64_t>(Bytes(state).subspan(kFeaturesInUseAt)) | 0x3U;
  std::uint32_t size = kFeaturesInUseAt + 64;
  for (unsigned feature = 2; feature < 64; ++feature) {
    if ((features >> feature & 1U) != 0) size = std::max(size, end_of_feature(feature));
  }
  const std::uint32_t end_mark = FP_XSTATE_MAGIC2;
  state.resize(xsave_bytes() + sizeof end_mark);
  store(MutableBytes(state).subspan(kSoftwareBytesAt),
        _fpx_sw_bytes{FP_XSTATE_MAGIC1, static_cast<std::uint32_t>(state.size()), features, size});
  // Some kernels look for the mark after `size`, and others after the last feature that the thread
  // may use. Without it they silently restore only the SSE registers.
  store(MutableBytes(state).subspan(size), end_mark);
  for (unsigned feature = 2; feature < 64; ++feature) {
    const std::uint32_t end = end_of_feature(feature);
    if (end > size && end <= xsave_bytes()) store(MutableBytes(state).subspan(end), end_mark);
  }
  return state;
}

// A thread that was stopped within a system call must make it again.
user_regs_struct rewound(user_regs_struct registers) {
  // ERESTARTSYS, ERESTARTNOINTR, ERESTARTNOHAND and ERESTART_RESTARTBLOCK
  constexpr std::array<std::int64_t, 4> kRestartCodes = {-512, -513, -514, -516};
  const auto result = static_cast<std::int64_t>(registers.rax);
  if (static_cast<std::int64_t>(registers.orig_rax) >= 0 &&
      std::find(kRestartCodes.begin(), kRestartCodes.end(), result) != kRestartCodes.end()) {
    registers.rax = registers.orig_rax;
    registers.rip -= kSyscallInstructionBytes;
  }
  return registers;
}

sigcontext context_of(const user_regs_struct& r) {
  sigcontext context{r.r8,  r.r9,  r.r10, r.r11, r.r12, r.r13, r.r14, r.r15, r.rdi,
                     r.rsi, r.rbp, r.rbx, r.rdx, r.rax, r.rcx, r.rsp, r.rip, r.eflags};
  context.cs = static_cast<std::uint16_t>(r.cs);
  context.__pad0 = static_cast<std::uint16_t>(r.ss);  // glibc's name for the kernel's `ss`
  return context;
}

user_regs_struct registers_of(const Tracee& thread) {
  user_regs_struct registers{};
  thread.request(PTRACE_GETREGS, 0, &registers);
  return registers;
}

}  // namespace

RemoteCaller::RemoteCaller(pid_t pid, Tracee& thread) : pid_(pid), thread_(thread) {
  const auto unsupported = [&](const char* reason) {
    return Error(Outcome::kUndone, fmt::format("cannot call into process {}: {}", pid, reason),
                 "Use --engine driver.", ErrorId::kInjectionFailed);
  };
  const Path status = proc_path(thread.id(), "status");
  if (keyed_value(status, "x86_Thread_features").value_or("").find("shstk") != std::string::npos) {
    throw unsupported("it uses a shadow stack");
  }
  std::tie(sigreturn_, syscall_) = find_return_code(pid);
  if (sigreturn_ == 0 || syscall_ == 0) throw unsupported("it has no signal return code");
  stack_top_ = registers_of(thread).rsp - kRedZoneBytes;
}

RemoteCaller::~RemoteCaller() {
  try {
    // A call that we have given up on still needs its frame.
    for (; !is_within_call_ && !covered_.empty(); covered_.pop_back())
      write_remote(pid_, covered_.back().first, covered_.back().second);
  } catch (const std::exception&) {
    // The process has ended.
  }
}

void RemoteCaller::write_over(std::uint64_t address, Bytes bytes) {
  std::vector<std::byte> before(bytes.size());
  if (try_read_remote(pid_, address, before)) covered_.emplace_back(address, std::move(before));
  write_remote(pid_, address, bytes);
}

std::uint64_t RemoteCaller::libc_function(std::string_view name) const {
  for (const MemoryRegion& library : c_libraries_in(memory_map_of(pid_))) {
    if (const auto address = find_symbol(pid_, library.begin, name)) return *address;
  }
  throw Error(Outcome::kUndone, fmt::format("process {} has no glibc with {}", pid_, name),
              "Use --engine driver.", ErrorId::kInjectionFailed);
}

std::uint64_t RemoteCaller::push(Bytes bytes) {
  stack_top_ = round_down(stack_top_ - bytes.size(), 64);
  write_over(stack_top_, bytes);
  return stack_top_;
}

std::uint64_t RemoteCaller::write_signal_frame(const user_regs_struct& registers) {
  const std::vector<std::byte> state = extended_state_of(thread_);
  const std::uint64_t state_address = round_down(stack_top_ - state.size(), 64);
  write_over(state_address, state);

  SignalFrame frame{.return_address = sigreturn_, .context = context_of(rewound(registers))};
  frame.context.__fpstate_word = state_address;
  thread_.request(PTRACE_GETSIGMASK, sizeof frame.blocked_signals, &frame.blocked_signals);
  // On entry to a function the stack pointer is 8 past a multiple of 16.
  const std::uint64_t address = round_down(state_address - sizeof frame, 16) - 8;
  write_over(address, bytes_of(frame));
  return address;
}

std::int64_t RemoteCaller::run(std::uint64_t code, std::uint64_t rax,
                               std::vector<std::uint64_t> arguments) {
  user_regs_struct registers = registers_of(thread_);
  const std::uint64_t frame = write_signal_frame(registers);
  arguments.resize(6);
  std::size_t next = 0;
  for (auto* target : {&registers.rdi, &registers.rsi, &registers.rdx, &registers.rcx,
                       &registers.r8, &registers.r9}) {
    *target = arguments[next++];
  }
  registers.r10 = registers.rcx;  // where a system call takes its fourth argument
  registers.rip = code;
  registers.rsp = frame;
  registers.rax = rax;
  registers.orig_rax = ~0ULL;
  registers.eflags &= ~0x400ULL;  // the direction flag
  // The one step that changes the thread. Before it nothing has happened; after it all will.
  thread_.request(PTRACE_SETREGS, 0, &registers);
  is_within_call_ = true;

  const Clock::time_point deadline = Clock::now() + kCallTimeout;
  std::int64_t last_result = -ENOSYS;
  for (;;) {
    thread_.run_to_system_call(deadline);
    registers = registers_of(thread_);
    if (registers.orig_rax == SYS_rt_sigreturn && registers.rsp == frame + 8) break;
    // A signal handler of the job's would run further down the stack.
    if (registers.rsp == frame) last_result = static_cast<std::int64_t>(registers.rax);
  }
  thread_.run_to_system_call(deadline);
  is_within_call_ = false;
  return last_result;
}

void RemoteCaller::call(std::uint64_t function, std::initializer_list<std::uint64_t> arguments) {
  run(function, 0, arguments);
}

std::uint64_t RemoteCaller::system_call(const char* purpose, long number,
                                        std::initializer_list<std::uint64_t> arguments) {
  const std::int64_t result = run(syscall_, static_cast<std::uint64_t>(number), arguments);
  if (result < 0) {
    throw os_error(fmt::format("{} in process {}", purpose, pid_), static_cast<int>(-result));
  }
  return static_cast<std::uint64_t>(result);
}

}  // namespace ckpt
