#include "core/engine/injected_calls.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "core/os/seccomp.h"

namespace ckpt {
namespace {

constexpr long kThreadFlags = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD |
                              CLONE_SYSVSEM | CLONE_SETTLS | CLONE_PARENT_SETTID |
                              CLONE_CHILD_CLEARTID;

// With those of glibc's dlopen and pthread_create, and the arguments that filters look at.
constexpr auto kCalls = std::to_array<SystemCall>({
    {"memfd_create", SYS_memfd_create, {1, MFD_CLOEXEC | MFD_ALLOW_SEALING}},
    {"ftruncate", SYS_ftruncate},
    {"fcntl", SYS_fcntl, {3, F_ADD_SEALS}},
    {"openat", SYS_openat, {AT_FDCWD, 1, O_RDONLY | O_CLOEXEC}},
    {"read", SYS_read},
    {"newfstatat", SYS_newfstatat},
    {"fstat", SYS_fstat},
    {"close", SYS_close},
    {"mmap", SYS_mmap, {0, 1, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_FIXED}},
    {"mmap", SYS_mmap, {0, 1, PROT_READ | PROT_WRITE, MAP_SHARED}},
    {"mprotect", SYS_mprotect, {0, 1, PROT_READ | PROT_WRITE}},
    {"munmap", SYS_munmap},
    {"madvise", SYS_madvise, {0, 1, MADV_DONTFORK}},
    {"madvise", SYS_madvise, {0, 1, MADV_HUGEPAGE}},
    {"prlimit64", SYS_prlimit64, {0, RLIMIT_FSIZE}},
    {"clone3", SYS_clone3},
    {"clone", SYS_clone, {kThreadFlags}},
    {"rseq", SYS_rseq},
    {"set_robust_list", SYS_set_robust_list},
    {"exit", SYS_exit},
    {"gettid", SYS_gettid},
    {"rt_sigprocmask", SYS_rt_sigprocmask},
    {"rt_sigreturn", SYS_rt_sigreturn},
    {"sched_getaffinity", SYS_sched_getaffinity},
    {"sched_setaffinity", SYS_sched_setaffinity},
    {"sched_yield", SYS_sched_yield},
    {"futex", SYS_futex, {1, FUTEX_WAIT}},
    {"clock_nanosleep", SYS_clock_nanosleep},
    {"socketpair", SYS_socketpair, {AF_UNIX}},
    {"sendmsg", SYS_sendmsg},
    {"recvmsg", SYS_recvmsg},
    {"prctl", SYS_prctl, {PR_SET_NAME}},
});

}  // namespace

void require_injected_calls(const std::vector<CudaProcess>& processes) {
  for (const CudaProcess& process : processes) {
    if (const auto objection = seccomp_objection(process.driver_thread, kCalls)) {
      throw Error(Outcome::kRefused, fmt::format("process {} {}", process.id.pid, *objection),
                  "Use --engine driver, which makes no calls in the job, or loosen the filter.",
                  ErrorId::kInjectionFailed);
    }
  }
}

}  // namespace ckpt
