#pragma once

#include <linux/futex.h>
#include <linux/kcmp.h>
#include <sched.h>

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <ctime>
#include <new>
#include <optional>

#include "core/probe/borrowed_thread.h"

// A freeze interrupts each thread's wait. The kernel keeps the deadline where neither CRIU nor we
// can read it, so CRIU has such a wait fail with EINTR. Here it becomes a call that starts again,
// with the time that it had left. That comes from when the scheduler last ran the thread.
namespace ckpt::probe {

inline constexpr std::int64_t kMillisecond = 1'000'000;
inline constexpr std::int64_t kSecond = 1000 * kMillisecond;

/// What follows `key` and its colon in a file of /proc, as a number. -1 if it is not there.
inline long double proc_number(const char* path, const char* key) {
  const File file(std::fopen(path, "re"));
  for (std::array<char, 256> line{};
       file && std::fgets(line.data(), line.size(), file.get()) != nullptr;) {
    const char* colon = std::strchr(line.data(), ':');
    if (colon != nullptr && std::strncmp(line.data(), key, std::strlen(key)) == 0)
      return std::strtold(colon + 1, nullptr);
  }
  return -1;
}

inline std::array<char, 1024> proc_text(pid_t thread, const char* entry) {
  std::array<char, 1024> text{};
  if (const File file(std::fopen(proc_file(thread, entry).data(), "re")); file)
    text[std::fread(text.data(), 1, text.size() - 1, file.get())] = '\0';
  return text;
}

/// By the scheduler's clock of the CPU that the thread was on. Negative if the kernel does not say.
inline std::int64_t last_run(const char* sched_file) {
  return static_cast<std::int64_t>(proc_number(sched_file, "se.exec_start") * kMillisecond);
}

/// That clock leaves out the CPU's interrupts, so each has its own, which shows only there.
inline std::int64_t scheduler_time_on(int cpu) {
  cpu_set_t before{};
  cpu_set_t there{};
  CPU_SET(cpu, &there);
  if (::sched_getaffinity(0, sizeof before, &before) != 0 ||
      ::sched_setaffinity(0, sizeof there, &there) != 0)
    return -1;
  // Asking for our own time brings the scheduler's account up to date.
  timespec ignored{};
  ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &ignored);
  const std::int64_t now = last_run("/proc/thread-self/sched");
  ::sched_setaffinity(0, sizeof before, &before);
  return now;
}

/// Where a call has a timeout that counts from its start.
struct Timeout {
  int argument = -1;  ///< From 0. Negative if it has none.
  bool is_in_milliseconds = false;
  int remainder = -1;  ///< The argument that points to where the kernel writes what is left.
};

using Arguments = std::array<std::uint64_t, 6>;

/// Nothing unless `call` is a wait that the freeze would end.
inline std::optional<Timeout> timeout_of(long call, const Arguments& arguments) {
  switch (call) {
    case SYS_nanosleep:
      return Timeout{0, false, 1};
    case SYS_clock_nanosleep:
      return (arguments[1] & TIMER_ABSTIME) != 0 ? Timeout() : Timeout{2, false, 3};
    case SYS_futex:
      return (static_cast<int>(arguments[1]) & FUTEX_CMD_MASK) == FUTEX_WAIT ? Timeout{3}
                                                                             : Timeout();
    case SYS_poll:
      return Timeout{2, true};
    case SYS_epoll_wait:
    case SYS_epoll_pwait:
      return Timeout{3, true};
    case SYS_rt_sigtimedwait:
      return Timeout{2};
    case SYS_epoll_pwait2:
    case SYS_semtimedop:
      return Timeout{3};
    case SYS_io_getevents:
      return Timeout{4};
    case SYS_semop:
    // These have at most the timeout of their socket, which starts anew.
    case SYS_accept:
    case SYS_accept4:
    case SYS_connect:
    case SYS_read:
    case SYS_readv:
    case SYS_recvfrom:
    case SYS_recvmsg:
    case SYS_recvmmsg:
    case SYS_write:
    case SYS_writev:
    case SYS_sendto:
    case SYS_sendmsg:
    case SYS_sendmmsg:
      return Timeout();
    default:
      return std::nullopt;
  }
}

inline std::int64_t nanoseconds_at(pid_t thread, std::uint64_t address) {
  constexpr std::int64_t kSecondsMax = INT64_MAX / kSecond - 1;
  timespec time{};
  const bool is_read = address != 0 && move_memory(::process_vm_readv, thread, address, time);
  return is_read && time.tv_sec < kSecondsMax ? time.tv_sec * kSecond + time.tv_nsec : -1;
}

/// Negative if the wait has no end.
inline std::int64_t length_of(const Timeout& timeout, pid_t thread, const Arguments& arguments) {
  if (timeout.argument < 0) return -1;
  const std::uint64_t value = arguments[timeout.argument];
  return timeout.is_in_milliseconds ? static_cast<int>(value) * kMillisecond
                                    : nanoseconds_at(thread, value);
}

/// One thread's wait, from just before the freeze until the job runs again.
class Wait {
 public:
  /// Call for each thread before it is frozen.
  static void notice(pid_t thread) {
    const auto text = proc_text(thread, "syscall");
    char* rest = nullptr;
    long call = std::strtol(text.data(), &rest, 10);
    if (rest == text.data() || call < 0) return;
    Arguments arguments{};
    for (std::uint64_t& argument : arguments) argument = std::strtoull(rest, &rest, 16);
    const bool is_restarted = call == SYS_restart_syscall;
    if (is_restarted) call = restarted_call(thread, arguments);
    const std::optional<Timeout> timeout = timeout_of(call, arguments);
    const bool is_long = timeout && length_of(*timeout, thread, arguments) > kBrief;
    Wait* wait = is_long || is_restarted ? of(thread) : nullptr;
    if (wait == nullptr) return;
    wait->restarted_call_ = call;
    if (!is_long) return;
    // In this order, so that the count shows whether the thread has run since the others were read.
    wait->switches_ = switches_of(thread);
    wait->cpu_ = cpu_of(thread);
    wait->since_ = last_run(proc_file(thread, "sched").data());
  }

  /// Call for each frozen thread, before anything else has run on it.
  static void make_restartable(pid_t thread) {
    user_regs_struct registers{};
    if (!trace(PTRACE_GETREGS, thread, 0L, &registers) || registers.cs != kCodeSegment64 ||
        static_cast<long>(registers.orig_rax) < 0)
      return;
    const auto result = static_cast<long>(registers.rax);
    const bool would_fail = result == -EINTR || result == kRestartFromBlock;
    Wait* wait = would_fail || (result <= kRestart && result >= kRestartUnlessHandled) ? of(thread)
                                                                                       : nullptr;
    if (wait == nullptr) return;
    wait->frozen_ = registers;
    if (would_fail && wait->shorten(registers)) {
      registers.rax = static_cast<std::uint64_t>(kRestartUnlessHandled);
      if (trace(PTRACE_SETREGS, thread, 0L, &registers)) wait->frozen_ = registers;
    }
  }

  /// CRIU leaves each thread just before its call, so a signal that has come during the pause would
  /// not end the wait. This puts them back within their calls, where the kernel decides.
  static void put_all_back() {
    for (Wait* wait = all; wait != nullptr; wait = wait->next_) {
      user_regs_struct now{};
      if (trace(PTRACE_GETREGS, wait->thread_, 0L, &now) && now.rsp == wait->frozen_.rsp &&
          wait->frozen_.rip - now.rip <= 2)
        trace(PTRACE_SETREGS, wait->thread_, 0L, &wait->frozen_);
    }
  }

 private:
  // A wait that is no longer than this starts anew, which spares the pause the questions.
  static constexpr std::int64_t kBrief = 100 * kMillisecond;
  static constexpr long kRestart = -512;               // ERESTARTSYS
  static constexpr long kRestartUnlessHandled = -514;  // ERESTARTNOHAND
  static constexpr long kRestartFromBlock = -516;      // ERESTART_RESTARTBLOCK

  // CRIU ends with its dump, so these are never freed.
  static inline Wait* all = nullptr;

  static Wait* of(pid_t thread) {
    for (Wait* wait = all; wait != nullptr; wait = wait->next_) {
      if (wait->thread_ == thread) return wait;
    }
    void* memory = std::malloc(sizeof(Wait));
    return memory != nullptr ? all = new (memory) Wait(thread) : nullptr;
  }

  explicit Wait(pid_t thread) : next_(all), thread_(thread) {}

  // After a stop, as by Ctrl-Z, the kernel goes on under another number. Only four calls do.
  static long restarted_call(pid_t thread, const Arguments& arguments) {
    const auto place = proc_text(thread, "wchan");
    const auto is_in = [&](const char* word) { return std::strstr(place.data(), word) != nullptr; };
    if (is_in("poll")) return SYS_poll;
    if (is_in("futex")) return SYS_futex;
    // The kernel does not name its functions that sleep, but their caller.
    if (!is_in("sleep") && !is_in("syscall") && !is_in("x64_sys_call")) return -1;
    return nanoseconds_at(thread, arguments[0]) >= 0 ? SYS_nanosleep : SYS_clock_nanosleep;
  }

  static long switches_of(pid_t thread) {
    return static_cast<long>(
        proc_number(proc_file(thread, "sched").data(), "nr_voluntary_switches"));
  }

  static int cpu_of(pid_t thread) {
    constexpr int kFieldsAfterName = 37;
    const auto text = proc_text(thread, "stat");
    const char* field = std::strrchr(text.data(), ')');
    for (int i = 0; i < kFieldsAfterName && field != nullptr; ++i)
      field = std::strchr(field + 1, ' ');
    return field != nullptr ? static_cast<int>(std::strtol(field, nullptr, 10)) : -1;
  }

  // Its functions do not use a call's arguments again, nor the far end of the stack's red zone.
  bool is_in_libc(std::uint64_t address) const {
    // Most threads of a process wait at the same few places, and its map may be long.
    for (const Wait* other = all; other != nullptr; other = other->next_) {
      if (other->is_shortened_ && other->frozen_.rip == address &&
          ::syscall(SYS_kcmp, thread_, other->thread_, KCMP_VM, 0, 0) == 0)
        return true;
    }
    const File map(std::fopen(proc_file(thread_, "maps").data(), "re"));
    for (std::array<char, PATH_MAX + 128> line{};
         map && std::fgets(line.data(), line.size(), map.get()) != nullptr;) {
      const char* dash = std::strchr(line.data(), '-');
      if (dash == nullptr || std::strtoull(dash + 1, nullptr, 16) <= address) continue;
      return std::ranges::any_of(
          std::array{"/libc.so", "/libc-2", "/libpthread", "/ld-musl"},
          [&](const char* name) { return std::strstr(line.data(), name) != nullptr; });
    }
    return false;
  }

  // Negative if that is unknown. It errs on the short side, so that no wait ends early.
  std::int64_t time_waited() const {
    const long switches = switches_of(thread_);
    if (switches < 0) return -1;
    // The freeze is one. With more, the wait has only just begun.
    if (since_ <= 0 || cpu_ < 0 || switches > switches_ + 1) return 0;
    const std::int64_t now = scheduler_time_on(cpu_);
    return now < 0 ? -1 : std::max<std::int64_t>(now - since_, 0);
  }

  // Makes `registers` those of the rest of the wait. False if it must fail after all.
  bool shorten(user_regs_struct& registers) {
    constexpr std::uint64_t kRedZoneBytes = 128;
    const std::array slots = {&registers.rdi, &registers.rsi, &registers.rdx,
                              &registers.r10, &registers.r8,  &registers.r9};
    Arguments arguments{};
    std::ranges::transform(slots, arguments.begin(), [](auto* slot) { return *slot; });
    if (registers.orig_rax == SYS_restart_syscall) registers.orig_rax = restarted_call_;
    const std::optional<Timeout> timeout =
        timeout_of(static_cast<long>(registers.orig_rax), arguments);
    if (!timeout) return false;
    const std::int64_t length = length_of(*timeout, thread_, arguments);
    const std::uint64_t remainder = timeout->remainder >= 0 ? arguments[timeout->remainder] : 0;
    if (length <= kBrief || remainder == arguments[timeout->argument]) return true;

    std::int64_t left = nanoseconds_at(thread_, remainder);
    if (left < 0) {
      const auto clock = static_cast<int>(arguments[0]);
      const bool counts_cpu_time = registers.orig_rax == SYS_clock_nanosleep &&
                                   (clock < 0 || clock == CLOCK_PROCESS_CPUTIME_ID);
      const std::int64_t waited = counts_cpu_time ? -1 : time_waited();
      if (waited < 0) return false;
      left = std::max<std::int64_t>(length - waited, 1);
    }
    if (!is_in_libc(registers.rip)) return false;
    is_shortened_ = true;
    timespec rest{left / kSecond, left % kSecond};
    *slots[timeout->argument] =
        timeout->is_in_milliseconds ? (left - 1) / kMillisecond + 1 : registers.rsp - kRedZoneBytes;
    return timeout->is_in_milliseconds ||
           move_memory(::process_vm_writev, thread_, *slots[timeout->argument], rest);
  }

  Wait* next_;
  pid_t thread_;
  long restarted_call_ = -1;
  long switches_ = 0;
  int cpu_ = -1;
  std::int64_t since_ = 0;
  bool is_shortened_ = false;
  user_regs_struct frozen_{};
};

}  // namespace ckpt::probe
