#include <fmt/core.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <netinet/in.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "core/base/log.h"
#include "core/os/procfs.h"
#include "core/tracker/address_book.h"
#include "tools/ckpt/job_environment.h"
#include "tools/ckpt/options.h"
#include "tools/ckpt/program.h"
#include "tools/ckpt/series_options.h"
#include "tools/ckpt/share_terms.h"

namespace ckpt {

namespace {

struct RunOptions {
  bool tracks = false;
  bool shares = false;
  ShareTerms terms;
  std::optional<Supervision> supervision;
  std::span<char*> command;

  bool has_other_nodes() const { return supervision && supervision->membership; }
};

void add_share_options(CLI::App& app, RunOptions& options) {
  using cli::add;
  CLI::Option* share = add(app, "--share", options.shares,
                           "Give up GPU memory when another such job needs it, and get it back at "
                           "the next use. Implies --track");
  ShareTerms& terms = options.terms;
  for (CLI::Option* option :
       {add(app, "--priority", terms.priority,
            "A higher one takes the GPU at once from a lower one (default: 0)"),
        add(app, "--idle", terms.idle, "Also park after this long without GPU work"),
        add(app, "--spill", terms.spill,
            "Where parked state goes beyond --host-mem (default: a private directory in "
            "/var/tmp)")}) {
    option->needs(share);
  }
}

// Nothing if it only printed the help.
std::optional<RunOptions> parse_run(std::span<char*> words) {
  CLI::App app(
      "Run a command so that it can be saved, and saved faster.\n"
      "Turns io_uring off, which torch.distributed, uvloop and others on libuv would use,\n"
      "and multipath TCP, which Go's servers would.\n"
      "COMMAND follows the options and --, and takes this process's place and PID.\n"
      "With --to, ckpt stays as its parent instead, and keeps it alive.",
      "ckpt run");
  app.footer("Example:\n  ckpt run --track -- torchrun --nproc-per-node 8 train.py");
  app.prefix_command();
  RunOptions options;
  cli::add(app, "--track", options.tracks,
           "Let ckpt own the job's GPU memory, for the much faster device engine and for ranks "
           "that share it. Turns off NCCL's InfiniBand, NVLS and MNNVL, unless their variables "
           "are set");
  add_share_options(app, options);
  SupervisionOptions supervision(app);
  // Both kinds of options have it.
  CLI::Option* host_memory = app.get_option("--host-mem");
  host_memory->remove_needs(app.get_option("--to"));
  host_memory->group(app.get_option("--share")->get_group())
      ->description(
          "With --share, RAM for parked state (default: half of what can be spared). With --to, "
          "also as for save");
  const auto misuse = [](const std::string& problem) {
    return Error(Outcome::kUsage, problem, "See `ckpt run --help`.");
  };
  try {
    app.parse(std::vector<std::string>(words.rbegin(), words.rend()));
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() != 0) throw misuse(error.what());
    app.exit(error);
    return std::nullopt;
  }
  options.command = words.last(app.remaining().size());
  const std::string_view first = options.command.empty() ? "" : options.command[0];
  if (first == "--") options.command = options.command.subspan(1);
  if (first != "--" && first.starts_with('-'))
    throw misuse(fmt::format("run has no option {}", first));
  if (options.command.empty()) throw misuse("run takes a command");
  if (options.terms.idle == Duration(0)) throw misuse("--idle needs a duration above 0");
  options.supervision = supervision.finish();
  options.tracks = options.tracks || options.shares || options.has_other_nodes();
  options.terms.host_memory = supervision.settings().host_memory;
  if (options.terms.host_memory && !options.shares && !options.supervision)
    throw misuse("--host-mem requires --share or --to");
  return options;
}

// CRIU can dump neither io_uring nor multipath TCP. Both fail as on a kernel without them, which
// their users know how to do without.
void deny_undumpable() {
  // CRIU does not run there, and a filter that ckpt cannot read would rule out the fast engines.
  if (is_under_gvisor()) return;
  std::array<sock_filter, 13> filter = {{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, arch)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, AUDIT_ARCH_X86_64, 0, 10),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_io_uring_setup, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_socket, 0, 6),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[0])),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, AF_INET, 1, 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, AF_INET6, 0, 3),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[2])),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, IPPROTO_MPTCP, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPROTONOSUPPORT),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program{filter.size(), filter.data()};
  // Without the flag, some kernels slow a filtered process down with mitigations.
  const auto install = [&] {
    return ::syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_SPEC_ALLOW,
                     &program) == 0;
  };
  if (install()) return;
  // An ordinary user may install a filter only after giving up setuid programs.
  if (errno == EACCES && ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && install()) return;
  // The job can run without, and a save refuses it only if it does open one of them.
  log::note(os_error("turn io_uring and multipath TCP off with seccomp", errno).what());
}

using Variables = std::map<std::string, std::string>;

// Those that the job has beside ours, or in their place.
Variables variables_for(const RunOptions& options) {
  Launch launch{{options.command.begin(), options.command.end()}};
  launch.is_part_of_group = options.has_other_nodes();
  for (char** variable = environ; *variable != nullptr; ++variable) {
    const std::string name(*variable, std::strcspn(*variable, "="));
    launch.variables.emplace(name, setting(name.c_str()));
  }
  Variables variables = job_defaults(launch, options.tracks);
  std::erase_if(variables, [&](const auto& one) { return launch.variables.contains(one.first); });
  if (options.tracks)
    variables["LD_PRELOAD"] = preloads_with(setting("LD_PRELOAD"), tracker_library());
  if (options.has_other_nodes()) variables[tracker::kAddressBookVariable] = random_id();
  if (options.shares) variables.merge(prepare_to_share(options.terms));
  return variables;
}

[[noreturn]] void become(std::span<char*> command, const Variables& variables) {
  for (const auto& [name, value] : variables) ::setenv(name.c_str(), value.c_str(), 1);
  deny_undumpable();
  ::execvp(command[0], command.data());
  const int error_number = errno;
  log::error(os_error(fmt::format("run {}", command[0]), error_number).what(),
             "Check the command and PATH.");
  std::_Exit(error_number == ENOENT ? 127 : 126);  // as a shell would
}

service::Command command_for_supervisor(const RunOptions& options) {
  service::Command command{{options.command.begin(), options.command.end()}};
  Variables variables = variables_for(options);
  if (options.shares)
    command.meanwhile = [keeper = std::make_shared<ArbiterKeeper>(variables)] { keeper->look(); };
  command.execute = [words = options.command, variables] { become(words, variables); };
  return command;
}

}  // namespace

int run_job(std::span<char*> words) {
  const std::optional<RunOptions> options = parse_run(words);
  if (!options) return 0;
  if (!options->supervision) become(options->command, variables_for(*options));
  return keep_alive(*options->supervision, [&] { return command_for_supervisor(*options); });
}

}  // namespace ckpt
