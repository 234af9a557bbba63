#pragma once

#include <dirent.h>
#include <elf.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <memory>

namespace ckpt::probe {

inline constexpr std::uint64_t kCodeSegment64 = 0x33;

struct Closer {
  void operator()(FILE* file) const { std::fclose(file); }
  void operator()(DIR* directory) const { ::closedir(directory); }
};
using File = std::unique_ptr<FILE, Closer>;

template <typename Address, typename Data>
bool trace(int request, pid_t thread, Address address, Data data) {
  return ::syscall(SYS_ptrace, request, thread, address, data) >= 0;
}

/// process_vm_readv or process_vm_writev, for all of `value`.
template <typename T>
bool move_memory(decltype(::process_vm_readv) move, pid_t thread, std::uint64_t address, T& value) {
  const iovec ours{&value, sizeof value};
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const iovec theirs{reinterpret_cast<void*>(address), sizeof value};
  return move(thread, &ours, 1, &theirs, 1, 0) == sizeof value;
}

inline std::array<char, 64> proc_file(pid_t pid, const char* entry) {
  std::array<char, 64> path{};
  std::snprintf(path.data(), path.size(), "/proc/%d/%s", pid, entry);
  return path;
}

/// The address of a `syscall` in the vDSO, which any program has. 0 if it has unmapped that.
inline std::uint64_t find_system_call(pid_t pid) {
  const File vector(std::fopen(proc_file(pid, "auxv").data(), "re"));
  for (Elf64_auxv_t entry{}; vector && std::fread(&entry, sizeof entry, 1, vector.get()) == 1;) {
    std::array<char, 4096> code{};
    const std::uint64_t start = entry.a_un.a_val;
    if (entry.a_type != AT_SYSINFO_EHDR) continue;
    for (std::uint64_t page = start; page < start + 2 * code.size(); page += code.size()) {
      if (!move_memory(::process_vm_readv, pid, page, code)) return 0;
      if (page == start && std::memcmp(code.data(), ELFMAG, SELFMAG) != 0) return 0;
      if (const void* found = ::memmem(code.data(), code.size(), "\x0f\x05", 2))
        return page + static_cast<std::uint64_t>(static_cast<const char*>(found) - code.data());
    }
  }
  return 0;
}

/// Has a thread, which the caller has seized and stopped, make system calls, and then leaves it as
/// it was. Unlike RemoteCaller, it needs no libc and runs no signal handler. But the whole process
/// must be frozen, and would not survive the caller's death.
class BorrowedThread {
 public:
  using Scratch = std::array<std::uint64_t, 17>;

  /// `instruction` is the address of any `syscall` in the thread's process.
  BorrowedThread(pid_t id, std::uint64_t instruction) : id_(id), instruction_(instruction) {
    constexpr int kGetRseq = 0x420f;  // PTRACE_GET_RSEQ_CONFIGURATION
    if (instruction == 0 || !trace(PTRACE_GETREGS, id, 0L, &registers_) ||
        registers_.cs != kCodeSegment64 || !trace(PTRACE_GETSIGMASK, id, sizeof mask_, &mask_))
      return;
    has_scratch_ = move_memory(::process_vm_readv, id, scratch(), covered_);
    // The kernel forgets a restartable sequence once the thread runs outside it.
    std::array<std::uint64_t, 3> rseq{};
    if (trace(kGetRseq, id, sizeof rseq, &rseq) && rseq[0] != 0 &&
        move_memory(::process_vm_readv, id, rseq[0] + sizeof sequence_, sequence_))
      sequence_address_ = rseq[0] + sizeof sequence_;
    const std::uint64_t all = ~std::uint64_t{0};
    is_borrowed_ = trace(PTRACE_SETSIGMASK, id, sizeof all, &all);
  }
  BorrowedThread(const BorrowedThread&) = delete;
  BorrowedThread& operator=(const BorrowedThread&) = delete;

  ~BorrowedThread() {
    if (!is_borrowed_) return;
    // Back to the kind of stop that it was in, from which an interrupted call starts again.
    if (trace(PTRACE_INTERRUPT, id_, 0L, 0L)) run_to_stop(PTRACE_CONT);
    trace(PTRACE_SETREGS, id_, 0L, &registers_);
    trace(PTRACE_SETSIGMASK, id_, sizeof mask_, &mask_);
    if (has_scratch_) move_memory(::process_vm_writev, id_, scratch(), covered_);
    if (sequence_ != 0) move_memory(::process_vm_writev, id_, sequence_address_, sequence_);
    if (was_told_to_stop_) ::syscall(SYS_tkill, id_, SIGSTOP);
  }

  /// Within what it shares with the kernel for restartable sequences; 0 if it has no such area.
  std::uint64_t sequence_address() const { return sequence_address_; }

  /// Where a call may find its input and put its results.
  std::uint64_t scratch() const { return registers_.rsp - sizeof(Scratch); }
  Scratch read_scratch() const {
    Scratch found{};
    move_memory(::process_vm_readv, id_, scratch(), found);
    return found;
  }
  void write_scratch(Scratch input) { move_memory(::process_vm_writev, id_, scratch(), input); }

  /// The call's result, which is negative if it failed or could not be made.
  long call(long number, std::array<std::uint64_t, 5> arguments) {
    user_regs_struct registers = registers_;
    registers.rip = instruction_;
    registers.orig_rax = ~0ULL;
    registers.rax = static_cast<std::uint64_t>(number);
    std::size_t next = 0;
    for (auto* to : {&registers.rdi, &registers.rsi, &registers.rdx, &registers.r10, &registers.r8})
      *to = arguments[next++];
    registers.r9 = 0;
    if (!is_borrowed_ || !trace(PTRACE_SETREGS, id_, 0L, &registers)) return -1;
    // It stops as it enters the call, and as it leaves.
    for (int stops = 0; stops < 2;) {
      const int status = run_to_stop(PTRACE_SYSCALL);
      if (status == 0) return -1;
      if (status >> 16 != 0 || WSTOPSIG(status) == SIGSTOP) continue;
      if ((WSTOPSIG(status) & 0x7f) != SIGTRAP) return -1;
      ++stops;
    }
    return trace(PTRACE_GETREGS, id_, 0L, &registers) ? static_cast<long>(registers.rax) : -1;
  }

 private:
  // The wait status, or 0 if the thread has ended.
  int run_to_stop(int request) {
    int status = 0;
    if (!trace(request, id_, 0L, 0L)) return 0;
    while (::waitpid(id_, &status, __WALL) < 0) {
      if (errno != EINTR) return 0;
    }
    is_borrowed_ = WIFSTOPPED(status);
    // No mask holds that signal off.
    was_told_to_stop_ |= status >> 8 == SIGSTOP;
    return is_borrowed_ ? status : 0;
  }

  pid_t id_;
  std::uint64_t instruction_;
  user_regs_struct registers_{};
  std::uint64_t mask_ = 0;
  Scratch covered_{};
  std::uint64_t sequence_address_ = 0;
  std::uint64_t sequence_ = 0;
  bool has_scratch_ = false;
  bool is_borrowed_ = false;
  bool was_told_to_stop_ = false;
};

}  // namespace ckpt::probe
