#include "core/os/seccomp.h"

#include <fmt/core.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>

#include "core/base/error.h"
#include "core/os/procfs.h"
#include "core/os/tracee.h"

namespace ckpt {
namespace {

using Filter = std::vector<sock_filter>;

std::uint64_t filter_count(pid_t thread) {
  const Path status = proc_path(thread, "status");
  return keyed_number(status, "Seccomp_filters")
      .value_or(keyed_number(status, "Seccomp").value_or(0));
}

// Nothing without CAP_SYS_ADMIN, or if we have a filter ourselves.
std::optional<std::vector<Filter>> filters_of(pid_t thread) {
  const Tracee stopped(thread);
  for (std::vector<Filter> filters;;) {
    Filter filter(BPF_MAXINSNS);
    const long length =
        ::syscall(SYS_ptrace, PTRACE_SECCOMP_GET_FILTER, thread, filters.size(), filter.data());
    if (length < 0) return errno == ENOENT ? std::optional(filters) : std::nullopt;
    filter.resize(length);
    filters.push_back(std::move(filter));
  }
}

bool install(std::span<sock_filter> filter) {
  const sock_fprog program{static_cast<std::uint16_t>(filter.size()), filter.data()};
  return ::syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &program) == 0;
}

// The kernel judges, in a child where another filter fails every call that `filter` lets live.
bool is_fatal(Filter filter, std::span<const SystemCall> calls) {
  std::array<sock_filter, 5> fail_all = {{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_seccomp, 2, 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 1, 0),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const pid_t child = ::_Fork();
  if (child < 0) throw os_error("start a process", errno);
  if (child == 0) {
    ::prctl(PR_SET_DUMPABLE, 0);
    ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    if (!install(fail_all) || !install(filter)) ::_exit(1);
    for (const auto& [name, number, with] : calls)
      ::syscall(number, with[0], with[1], with[2], with[3], with[4], with[5]);
    ::syscall(SYS_exit_group, 0);
    __builtin_trap();
  }
  int status = 0;
  while (::waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return status != 0;
}

}  // namespace

std::optional<std::string> seccomp_objection(pid_t thread, std::span<const SystemCall> calls) {
  const std::uint64_t count = filter_count(thread);
  if (count == 0) return std::nullopt;
  const std::optional<std::vector<Filter>> filters = filters_of(thread);
  if (!filters) {
    // A container's filter is ours too, and lets us live.
    if (count <= filter_count(::getpid())) return std::nullopt;
    return "has a seccomp filter that ckpt cannot read";
  }
  for (const Filter& filter : *filters) {
    if (!is_fatal(filter, calls)) continue;
    for (const SystemCall& call : calls) {
      if (is_fatal(filter, {&call, 1}))
        return fmt::format("has a seccomp filter that forbids {}", call.name);
    }
  }
  return std::nullopt;
}

}  // namespace ckpt
