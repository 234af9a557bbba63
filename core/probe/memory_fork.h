#pragma once

#include <fcntl.h>
#include <sched.h>
#include <sys/socket.h>

#include "core/os/descriptor_message.h"
#include "core/probe/hidden_pages.h"
#include "core/probe/report.h"

// The probe's side of fork_protocol.h.
namespace ckpt::probe {

/// A child of a frozen process, which has a copy of its memory and runs none of its code. It shares
/// its parent's files, signals nobody at its end, and is reaped before the parent runs again.
class Fork {
 public:
  Fork(pid_t process, std::uint64_t instruction) : process_(process), instruction_(instruction) {
    inner_id_ = call_in_parent(SYS_clone, {CLONE_FS | CLONE_FILES | CLONE_PTRACE});
    if (inner_id_ <= 0) return;
    // In a container, our ID for it is another. The newest child comes last.
    std::array<char, 64> path{};
    std::snprintf(path.data(), path.size(), "/proc/%d/task/%d/children", process, process);
    const File children(std::fopen(path.data(), "re"));
    for (std::array<char, 16> word{};
         children && std::fscanf(children.get(), "%15s", word.data()) == 1;)
      id_ = static_cast<pid_t>(std::strtol(word.data(), nullptr, 10));
    if (!wait_for_change()) id_ = 0;
    // If CRIU died, it would run as a second copy of the job. Where the first request is refused,
    // so was CRIU's to suspend the job's filters.
    constexpr long kOptions = PTRACE_O_EXITKILL | PTRACE_O_TRACESYSGOOD;
    if (id_ != 0 && !trace(PTRACE_SETOPTIONS, id_, 0L, kOptions | PTRACE_O_SUSPEND_SECCOMP))
      trace(PTRACE_SETOPTIONS, id_, 0L, kOptions);
  }
  Fork(const Fork&) = delete;
  Fork& operator=(const Fork&) = delete;

  ~Fork() {
    if (inner_id_ <= 0) return;
    const auto child = static_cast<std::uint64_t>(inner_id_);
    if (id_ == 0 || ::kill(id_, SIGKILL) != 0) call_in_parent(SYS_kill, {child, SIGKILL});
    // Its parent can reap it only after its tracer has.
    while (wait_for_change()) {
    }
    call_in_parent(SYS_wait4, {child, 0, std::uint64_t{__WALL} | WNOHANG});
  }

  /// 0 if the kernel refused, as at a limit on processes.
  pid_t id() const { return id_; }

  /// Unmaps all else, so that the copy holds no file of the job's, and causes no needless copying.
  void keep_only(std::span<const Range> ranges) const {
    constexpr std::uint64_t kAddressesEnd = (std::uint64_t{1} << 47U) - kPageBytes;
    BorrowedThread thread(id_, instruction_);
    // It runs in the first of these pages, and the kernel writes to the second meanwhile.
    std::array needed = {round_down(instruction_, kPageBytes),
                         round_down(thread.sequence_address(), kPageBytes)};
    std::ranges::sort(needed);
    std::uint64_t at = 0;
    const auto unmap_until = [&](std::uint64_t end) {
      for (const std::uint64_t page : needed) {
        if (page < at || page >= end) continue;
        if (at < page) thread.call(SYS_munmap, {at, page - at});
        at = page + kPageBytes;
      }
      if (at < end) thread.call(SYS_munmap, {at, end - at});
    };
    for (const Range& range : ranges) {
      unmap_until(range.begin);
      at = range.end;
    }
    unmap_until(kAddressesEnd);
  }

 private:
  // The job would not survive CRIU's death while its thread is borrowed, so that is kept short.
  long call_in_parent(long number, std::array<std::uint64_t, 5> arguments) const {
    return BorrowedThread(process_, instruction_).call(number, arguments);
  }

  // False once it has ended and we have seen that.
  bool wait_for_change() const {
    int status = 0;
    pid_t found = -1;
    while (id_ > 0 && (found = ::waitpid(id_, &status, __WALL)) < 0 && errno == EINTR) {
    }
    return found > 0 && WIFSTOPPED(status);
  }

  const pid_t process_;
  const std::uint64_t instruction_;
  long inner_id_ = 0;
  pid_t id_ = 0;
};

inline bool receive_from_ckpt(void* into, std::size_t bytes) {
  for (auto* at = static_cast<char*>(into); bytes > 0;) {
    const ssize_t count = ::recv(kForkSocket, at, bytes, 0);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return false;
    at += count;
    bytes -= static_cast<std::size_t>(count);
  }
  return true;
}

template <typename T>
bool send_to_ckpt(T value) {
  return ::send(kForkSocket, &value, sizeof value, MSG_NOSIGNAL) == sizeof value;
}

/// Forks the frozen process if ckpt wants that, and hides from CRIU what ckpt then takes. Returns
/// false if the dump must fail.
inline bool offer_fork(pid_t pid, std::uint64_t instruction) {
  bool is_wanted = false;
  if (!send_to_ckpt(pid) || !receive_from_ckpt(&is_wanted, 1) || !is_wanted) return true;
  const Fork fork(pid, instruction);
  const File memory(std::fopen(proc_file(fork.id(), "mem").data(), "re"));
  const File pagemap(std::fopen(proc_file(fork.id(), "pagemap").data(), "re"));
  const bool is_made = memory && pagemap;
  std::uint64_t count = 0;
  if (!send_to_ckpt(is_made) || !is_made ||
      !try_send_descriptor(kForkSocket, ::fileno(memory.get())) ||
      !try_send_descriptor(kForkSocket, ::fileno(pagemap.get())) ||
      !receive_from_ckpt(&count, sizeof count) || count == 0)
    return true;
  void* block = std::malloc(sizeof(HiddenPages) + count * sizeof(Range));
  if (block == nullptr) return false;
  const std::span ranges(reinterpret_cast<Range*>(static_cast<HiddenPages*>(block) + 1), count);
  if (!receive_from_ckpt(ranges.data(), ranges.size_bytes())) {
    std::free(block);
    return true;
  }
  hidden_pages = new (block) HiddenPages{pid, ranges, hidden_pages};
  fork.keep_only(ranges);
  return true;
}

}  // namespace ckpt::probe
