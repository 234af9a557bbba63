#include <fmt/core.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>

#include "core/base/log.h"
#include "core/os/subprocess.h"
#include "core/tracker/protocol.h"
#include "tools/ckpt/command.h"

namespace ckpt {

namespace {

constexpr const char* kHelp = R"(Run a command so that it can be saved, and saved faster
Usage: ckpt run [--track] -- COMMAND...

Turns io_uring off, which torch.distributed, uvloop and others on libuv would use.
COMMAND takes this process's place and PID.

Options:
  --track    Let ckpt own the job's GPU memory, for the much faster device engine and
             for ranks that share it. Turns off NCCL's InfiniBand, NVLS and MNNVL, unless
             their variables are set.

Example:
  ckpt run --track -- torchrun --nproc-per-node 8 train.py
)";

// These keep the ranks on one node clear of what cannot be restored, or would not outlast a pause.
constexpr std::array<std::pair<const char*, const char*>, 8> kTrackedDefaults = {{
    {"NCCL_NVLS_ENABLE", "0"},
    {"TORCH_SYMM_MEM_DISABLE_MULTICAST", "1"},
    {"VLLM_ALLREDUCE_USE_SYMM_MEM", "0"},
    {"NCCL_MNNVL_ENABLE", "0"},
    {"NCCL_IB_DISABLE", "1"},
    {"NCCL_NET_PLUGIN", "none"},
    {"NCCL_RAS_ENABLE", "0"},
    {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "604800"},
}};

// Last, so that other preloads still see the job's calls as the job makes them.
void preload_tracker() {
  const Path library =
      own_program().parent_path().parent_path() / "lib/ckpt" / tracker::kLibraryName;
  if (::access(library.c_str(), R_OK) != 0) {
    throw Error(Outcome::kRefused, os_error("read " + library.string(), errno).what(),
                "Install ckpt again, with the lib folder beside its bin folder.", "bad-path");
  }
  if (library.string().find_first_of(" :") != std::string::npos) {
    throw Error(Outcome::kRefused, "LD_PRELOAD cannot name " + library.string(),
                "Install ckpt where the path has no space and no colon.", "bad-path");
  }
  const char* inherited = std::getenv("LD_PRELOAD");
  std::string preloads;
  for (const std::string_view other : split(inherited != nullptr ? inherited : "", " :")) {
    if (Path(other).filename() != tracker::kLibraryName) preloads += std::string(other) + ":";
  }
  ::setenv("LD_PRELOAD", (preloads + library.string()).c_str(), 1);
}

// As on a kernel without it, which every user of io_uring knows how to do without.
void deny_io_uring() {
  std::array<sock_filter, 6> filter = {{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, arch)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, AUDIT_ARCH_X86_64, 0, 3),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_io_uring_setup, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program{filter.size(), filter.data()};
  // Without the flag, some kernels slow a filtered process down with mitigations.
  const auto install = [&] {
    return ::syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_SPEC_ALLOW,
                     &program) == 0;
  };
  // An ordinary user may install a filter only after giving up setuid programs.
  if (!install() && (::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 || !install())) {
    throw os_error("turn io_uring off with seccomp", errno);
  }
}

}  // namespace

void run_job(std::span<char*> words) {
  const bool tracks = !words.empty() && words[0] == std::string_view("--track");
  if (tracks) words = words.subspan(1);
  const std::string_view first = words.empty() ? "" : words[0];
  if (first == "--help" || first == "-h") return fmt::print("{}", kHelp);
  if (first == "--") words = words.subspan(1);
  if (words.empty() || (first != "--" && first.starts_with('-'))) {
    throw Error(Outcome::kUsage, "run takes a command, and no options but --track",
                "See `ckpt run --help`.");
  }
  if (tracks) {
    preload_tracker();
    for (const auto& [name, value] : kTrackedDefaults) ::setenv(name, value, 0);
  }
  deny_io_uring();
  ::setenv("UV_USE_IO_URING", "0", 0);
  // Addresses on the loopback interface are the same wherever the job is restored.
  ::setenv("GLOO_SOCKET_IFNAME", "lo", 0);
  ::setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  // Its watchdog would take the pause for a hang, and abort the job.
  ::setenv("TORCH_NCCL_ENABLE_MONITORING", "0", 0);
  ::execvp(words[0], words.data());
  const int error_number = errno;
  log::error(os_error(fmt::format("run {}", words[0]), error_number).what(),
             "Check the command and PATH.");
  std::_Exit(error_number == ENOENT ? 127 : 126);  // as a shell would
}

}  // namespace ckpt
