#include "core/os/namespaces.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <linux/capability.h>
#include <linux/rtnetlink.h>
#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <future>
#include <map>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/os/netlink.h"
#include "core/os/procfs.h"
#include "core/os/subprocess.h"
#include "core/os/unix_socket.h"

namespace ckpt {

namespace {

constexpr const char* kInitVariable = "CKPT_INIT";
constexpr const char* kInitName = "ckpt-init";
constexpr const char* kLastPidFile = "/proc/sys/kernel/ns_last_pid";
constexpr int kInitLink = 3;
constexpr std::string_view kInitIsReady = "ready";

void must(int result, const char* action) {
  if (result != 0) throw os_error(action, errno);
}

void on_new_thread(const std::function<void()>& work) {
  std::async(std::launch::async, [&] {
    // Threads share their root directory, and only one that does not may change its mounts.
    must(::unshare(CLONE_FS), "enter a namespace");
    work();
  }).get();
}

// The first value from `last` on after which CRIU and its helpers would get none of `pids`.
pid_t safe_last_pid(pid_t last, const std::set<pid_t>& pids) {
  constexpr pid_t kPidsWeMayUse = 1000;
  for (const pid_t pid : pids) {
    if (pid > last && pid - last <= kPidsWeMayUse) last = pid;
  }
  return last;
}

void set_last_pid(const std::string& last) {
  write_all(open_file(kLastPidFile, O_WRONLY).get(), text_bytes(last), kLastPidFile);
}

void raise_loopback(const std::set<std::string>& addresses) {
  const UniqueFd socket(::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  ifreq request{};
  std::string_view("lo").copy(request.ifr_name, IFNAMSIZ - 1);
  request.ifr_flags = IFF_UP | IFF_LOOPBACK | IFF_RUNNING;
  must(::ioctl(socket.get(), SIOCSIFFLAGS, &request), "bring up the job's loopback interface");
  int aliases = 0;
  for (const std::string& text : addresses) {
    // CRIU can bind an IPv6 address that the host lacks.
    sockaddr_in address{.sin_family = AF_INET};
    if (::inet_pton(AF_INET, text.c_str(), &address.sin_addr) != 1 || text == "0.0.0.0" ||
        text.starts_with("127."))
      continue;
    ifreq alias{};
    fmt::format("lo:{}", ++aliases).copy(alias.ifr_name, IFNAMSIZ - 1);
    std::memcpy(&alias.ifr_addr, &address, sizeof address);
    must(::ioctl(socket.get(), SIOCSIFADDR, &alias), "give the job its address");
  }
}

UniqueFd open_network(const Path& path) {
  UniqueFd handle = try_open(path, O_RDONLY | O_NONBLOCK);
  if (!handle) throw os_error("open " + path.string(), errno).as(Outcome::kRefused);
  on_new_thread([&] {
    if (::setns(handle.get(), CLONE_NEWNET) == 0) return;
    throw Error(Outcome::kRefused, path.string() + " is not a network namespace that ckpt can join",
                "Give a path such as /run/netns/NAME or /proc/PID/ns/net.",
                ErrorId::kNetworkUnusable);
  });
  return handle;
}

void mount_empty(const Path& directory) {
  must(::mount("tmpfs", directory.c_str(), "tmpfs", MS_NOSUID | MS_NODEV, "mode=1777"),
       "mount a temporary directory for the job");
}

void hide_entries(const Path& directory, const std::set<Path>& hidden) {
  // This thread's own working directory keeps the entries in reach. /proc/self would not, among
  // the mounts of a job that has its own PIDs.
  must(::chdir(directory.c_str()), "enter a directory for the job");
  const Path original = ".";
  mount_empty(directory);
  for (const std::string& name : list_directory(original)) {
    const Path from = original / name;
    const Path to = directory / name;
    if (hidden.contains(to)) continue;
    std::error_code gone;
    if (std::filesystem::is_symlink(from, gone)) {
      std::filesystem::copy_symlink(from, to, gone);
      continue;
    }
    if (std::filesystem::is_directory(from, gone)) {
      make_private_directory(to);
    } else {
      open_file(to, O_WRONLY | O_CREAT);
    }
    if (::mount(from.c_str(), to.c_str(), nullptr, MS_BIND | MS_REC, nullptr) != 0) remove_tree(to);
  }
}

void empty_shared_memory(const std::set<Path>& shown) {
  std::map<Path, UniqueFd> originals;
  for (const Path& file : shown) originals[file] = try_open_without_links(file, O_PATH);
  mount_empty("/dev/shm");
  for (const auto& [file, original] : originals) {
    struct stat status {};
    must(::fstat(original.get(), &status), "find the job's log");
    open_or_make_directory(file.parent_path(), status.st_uid);
    open_file(file, O_WRONLY | O_CREAT);
    const Path from = path_through(original.get());
    must(::mount(from.c_str(), file.c_str(), nullptr, MS_BIND, nullptr), "show the job its log");
  }
}

void empty_terminals() {
  must(::mount("devpts", "/dev/pts", "devpts", MS_NOSUID | MS_NOEXEC,
               "newinstance,ptmxmode=666,mode=620"),
       "mount the job's /dev/pts");
}

// Most containers may change no setting, and few jobs need these.
void loosen(const char* setting, std::string_view value) {
  const UniqueFd file = try_open(setting, O_WRONLY);
  if (!file || ::write(file.get(), value.data(), value.size()) < 0)
    log::detail(os_error(fmt::format("set {} for the trial", setting), errno).what());
}

void make_every_address_local() {
  struct Request {
    rtmsg route;
    rtattr attribute{RTA_LENGTH(sizeof(int)), RTA_OIF};
    int loopback = 1;
  };
  for (const std::uint8_t family : {AF_INET, AF_INET6}) {
    const Request request{{.rtm_family = family,
                           .rtm_table = RT_TABLE_LOCAL,
                           .rtm_protocol = RTPROT_BOOT,
                           .rtm_scope = RT_SCOPE_HOST,
                           .rtm_type = RTN_LOCAL}};
    Netlink(NETLINK_ROUTE).create(RTM_NEWROUTE, bytes_of(request));
  }
  // A route is enough for an IPv4 socket to bind, but not for one of IPv6.
  loosen("/proc/sys/net/ipv6/ip_nonlocal_bind", "1");
}

void unshare_with_mounts(int others) {
  must(::unshare(CLONE_NEWNS | others), "create namespaces for the job");
  must(::mount(nullptr, "/", nullptr, MS_REC | MS_SLAVE, nullptr), "detach the job's mounts");
}

void leave_our_namespaces(const Namespaces::Plan& plan) {
  const bool new_network = plan.isolated && !plan.network;
  unshare_with_mounts(CLONE_NEWPID | (new_network ? CLONE_NEWNET : 0));
  if (plan.own_terminals) empty_terminals();
  std::set<Path> directories;
  for (const Path& entry : plan.hidden) directories.insert(entry.parent_path());
  for (const Path& directory : directories) {
    hide_entries(directory, plan.hidden);
    log::note(
        fmt::format("the job has socket files in {0}, so what the clone adds to {0} itself is "
                    "private, and goes when it ends",
                    directory.string()));
  }
  if (plan.isolated) empty_shared_memory(plan.shown);
  if (new_network) raise_loopback(plan.addresses);
}

int supervise(pid_t root) {
  sigset_t signals;
  sigfillset(&signals);
  for (;;) {
    int status = 0;
    for (pid_t ended = 0; (ended = ::waitpid(-1, &status, WNOHANG)) > 0;) {
      if (ended == root) return shell_status(status);
    }
    // If the restore failed, the job never became our child.
    if (::kill(root, 0) != 0) return 1;
    const timespec patience{1, 0};
    const int signal = ::sigtimedwait(&signals, nullptr, &patience);
    if (signal > 0 && signal != SIGCHLD) ::kill(root, signal);
  }
}

}  // namespace

bool share_namespace(pid_t one, pid_t other, const std::string& kind) {
  std::error_code gone;
  return std::filesystem::equivalent(proc_path(one, "ns/" + kind), proc_path(other, "ns/" + kind),
                                     gone) ||
         gone || !std::filesystem::exists(proc_path(one, "ns/" + kind), gone);
}

// A container could give its first process our name, but not our privileges too.
bool is_our_init(pid_t pid) {
  const Path status = proc_path(pid, "status");
  return read_text(proc_path(pid, "comm")) == std::string(kInitName) + "\n" &&
         share_namespace(pid, ::getpid(), "user") &&
         (keyed_number(status, "CapEff", 16).value_or(0) >> CAP_SYS_ADMIN & 1U) != 0;
}

bool is_outside_containers(pid_t pid) {
  pid_t reference = ::getpid();
  if (!share_namespace(pid, reference, "pid")) {
    for (reference = pid; inner_id(reference) > 1;) {
      reference = status_or_blank(reference).parent;
    }
    if (!is_our_init(reference)) return false;
  }
  return share_namespace(pid, reference, "mnt") && share_namespace(pid, reference, "user") &&
         share_namespace(pid, reference, "pid");
}

Namespaces Namespaces::of(pid_t pid) {
  Namespaces found;
  for (const std::string kind : {"net", "pid", "mnt"}) {
    if (share_namespace(pid, ::getpid(), kind)) continue;
    found.handles_.push_back(open_file(proc_path(pid, "ns/" + kind), O_RDONLY));
    found.own_mounts_ = kind == "mnt";
  }
  return found;
}

Namespaces Namespaces::start_init(pid_t root, const std::set<pid_t>& pids,
                                  const std::function<void()>& enter) {
  auto [ours, theirs] = make_socket_pair();
  // CRIU also needs the PIDs of ended processes whose /proc files the job holds, which are often
  // next to its own.
  const pid_t first = root == 0 ? 20'000 : 1;
  // Among the mounts of a job that has its own PIDs, /proc/self leads nowhere, and so the loader
  // must be told where the libraries that come with ckpt are.
  const Subprocess::Options start{
      .command = {own_program()},
      .environment = {fmt::format("{}={} {}", kInitVariable, root, safe_last_pid(first, pids)),
                      "LD_ORIGIN_PATH=" + own_program().parent_path().string()},
      .descriptors = {{kInitLink, theirs.get()}},
      .directory = "/",
      .own_session = true};
  std::optional<Subprocess> init;
  on_new_thread([&] {
    enter();
    init.emplace(start);
  });
  theirs.reset();
  const std::string answer = read_up_to(ours.get(), 512, kInitName);
  if (answer != kInitIsReady) {
    throw Error(Outcome::kRefused, answer.empty() ? "ckpt cannot start in a new namespace" : answer,
                answer.empty() ? "Install it where the job sees it too."
                               : "In a container, add --privileged.",
                ErrorId::kNoPrivileges);
  }
  Namespaces made = of(init->pid());
  made.init_ = init->pid();
  made.init_link_ = std::move(ours);
  init->disown();
  return made;
}

Namespaces Namespaces::create(const Plan& plan) {
  Namespaces made;
  UniqueFd network = plan.network ? open_network(*plan.network) : UniqueFd();
  if (!plan.free_pids.empty())
    made = start_init(plan.root, plan.free_pids, [&] { leave_our_namespaces(plan); });
  if (network) made.handles_.push_back(std::move(network));
  return made;
}

Namespaces Namespaces::for_trial(pid_t original, const std::set<pid_t>& pids, const Path& scratch,
                                 const Path& shadowed) {
  const UniqueFd mounts = share_namespace(original, ::getpid(), "mnt")
                              ? UniqueFd()
                              : open_file(proc_path(original, "ns/mnt"), O_RDONLY);
  return start_init(0, pids, [&] {
    if (mounts) must(::setns(mounts.get(), CLONE_NEWNS), "enter the job's namespaces");
    unshare_with_mounts(CLONE_NEWPID | CLONE_NEWNET);
    if (!shadowed.empty()) hide_entries(shadowed, {});
    if (!scratch.empty())
      must(::mount("tmpfs", scratch.c_str(), "tmpfs", 0, "mode=700"), "mount a scratch directory");
    empty_terminals();
    raise_loopback({});
    make_every_address_local();
    loosen("/proc/sys/net/ipv4/ping_group_range", "0 2147483647");
  });
}

Namespaces Namespaces::with_mount_point(const Path& directory) {
  Namespaces made;
  on_new_thread([&] {
    unshare_with_mounts(0);
    must(::mount(directory.c_str(), directory.c_str(), nullptr, MS_BIND | MS_REC, nullptr),
         "mount the container's root");
    made.handles_.push_back(open_file("/proc/thread-self/ns/mnt", O_RDONLY));
  });
  return made;
}

UniqueFd make_network() {
  UniqueFd handle;
  on_new_thread([&] {
    must(::unshare(CLONE_NEWNET), "create a network for the job");
    raise_loopback({});
    handle = open_file("/proc/thread-self/ns/net", O_RDONLY);
  });
  return handle;
}

void Namespaces::run(const std::function<void()>& work) const {
  if (handles_.empty()) return work();
  on_new_thread([&] {
    for (const UniqueFd& handle : handles_) {
      must(::setns(handle.get(), 0), "enter the job's namespaces");
    }
    work();
  });
}

bool has_loopback() {
  const UniqueFd socket(::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  ifreq request{};
  std::string_view("lo").copy(request.ifr_name, IFNAMSIZ - 1);
  return ::ioctl(socket.get(), SIOCGIFFLAGS, &request) != 0 || (request.ifr_flags & IFF_UP) != 0;
}

void keep_pids_free(const std::set<pid_t>& pids) {
  const auto last = static_cast<pid_t>(number_in(kLastPidFile).value_or(0));
  const pid_t safe = safe_last_pid(last, pids);
  // If this fails, CRIU reports a collision.
  if (safe != last) log::if_fails(log::detail, [&] { set_last_pid(std::to_string(safe)); });
}

std::optional<int> run_as_init() {
  const char* variable = std::getenv(kInitVariable);
  if (variable == nullptr || ::getpid() != 1) return std::nullopt;
  const std::vector<std::string_view> numbers = split(variable, " ");
  ::prctl(PR_SET_NAME, kInitName);
  sigset_t signals;
  sigfillset(&signals);
  ::sigprocmask(SIG_BLOCK, &signals, nullptr);
  try {
    must(::mount("proc", "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, nullptr),
         "mount the job's /proc");
    set_last_pid(std::string(numbers.at(1)));
    write_all(kInitLink, text_bytes(kInitIsReady), "to ckpt");
  } catch (const Error& error) {
    write_all(kInitLink, text_bytes(error.what()), "to ckpt");
    return 1;
  }
  ::shutdown(kInitLink, SHUT_WR);
  // ckpt closes its end when the job exists, or never will.
  std::array<std::byte, 1> nothing{};
  read_up_to(kInitLink, nothing, "from ckpt");
  ::close(kInitLink);
  const auto root = static_cast<pid_t>(leading_number(numbers[0]).value_or(0));
  return root != 0 ? supervise(root) : 0;
}

}  // namespace ckpt
