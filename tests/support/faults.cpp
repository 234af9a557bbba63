// Preloaded into ckpt by the tests, to make its calls to libc fail, crawl, or be its last.
//
//   FAULT_LOG     Each watched call appends "<function> <path>[ <second path>]" to this file.
//   FAULT_AT      The watched call, counted from 1, that meets the fault; or "function:N".
//   FAULT         ENOSPC or EIO: that call fails, if it concerns a path under FAULT_PATH; with
//                 FAULT_STICKY, so do all later writes. Only such calls are then counted.
//                 worker, foreground or both: is killed before that call. INT or TERM: the
//                 foreground gets that signal. job: FAULT_PID is killed.
//   FAULT_REMOVAL If set, the calls that remove a file or a directory are watched too.
//   FAULT_SLOW_US Each pwrite under FAULT_PATH takes this much longer.
//   FAULT_SLOW_READ_US  The same for each pread.
//   FAULT_LINGER  The worker stays in its exit for as long as this file exists.
//   FAULT_MEMO    A file. While it has a step's name, the next worker that is about to send its
//                 memo to another node renames it to FILE.caught, puts its PID there, and waits
//                 until that is removed.
//   FAULT_DENY    uring: io_uring is denied. direct: O_DIRECT is. exchange: RENAME_EXCHANGE is.
//                 late: O_DIRECT is, but only by fallocate, as on overlayfs over tmpfs.
//                 gvisor: /proc is as in such a sandbox, and no seccomp filter can be read.

#include <dlfcn.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <utility>

namespace {

std::string setting(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

template <typename Function>
Function* next(Function* /*ours*/, const char* name) {
  return reinterpret_cast<Function*>(::dlsym(RTLD_NEXT, name));
}

void deny_io_uring() {
  std::array<sock_filter, 4> filter = {{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_io_uring_setup, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program{filter.size(), filter.data()};
  if (::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0) std::abort();
}

pid_t foreground = 0;

[[gnu::constructor]] void start() {
  if (std::string(program_invocation_short_name) != "ckpt") return;
  foreground = ::getpid();
  ::unsetenv("LD_PRELOAD");  // CRIU is not under test
  if (setting("FAULT_DENY") == "uring") deny_io_uring();
}

// A thread that has entered other namespaces may have no /proc/self to ask.
std::string path_of(int fd) {
  std::array<char, 4096> path{};
  const std::string link = "/proc/self/fd/" + std::to_string(fd);
  return ::readlink(link.c_str(), path.data(), path.size() - 1) > 0 ? path.data() : "-";
}

void record(const std::string& line) {
  if (setting("FAULT_LOG").empty()) return;
  const int fd = ::open(setting("FAULT_LOG").c_str(), O_WRONLY | O_APPEND | O_CREAT, 0600);
  next(::write, "write")(fd, line.data(), line.size());
  ::close(fd);
}

// Workers are forks of the foreground. Only the first is to meet the fault.
bool is_first_to_fire() {
  const std::string mark = setting("FAULT_LOG") + ".fired";
  return ::close(::open(mark.c_str(), O_WRONLY | O_CREAT | O_EXCL, 0600)) == 0;
}

void send_signals(const std::string& fault) {
  if (fault == "job") ::kill(std::stoi(setting("FAULT_PID")), SIGKILL);
  if (fault == "INT" || fault == "TERM") ::kill(foreground, fault == "INT" ? SIGINT : SIGTERM);
  if (fault == "foreground" || fault == "both") ::kill(foreground, SIGKILL);
  if (fault == "worker" || fault == "both") ::kill(::getpid(), SIGKILL);
  ::usleep(20'000);
}

// Counts one watched call. True, with errno set, if it is to fail.
bool fails(const std::string& function, const std::string& path, const std::string& second = "") {
  static std::atomic<long> count = 0;
  const std::string fault = setting("FAULT");
  const int error_number = fault == "ENOSPC" ? ENOSPC : fault == "EIO" ? EIO : 0;
  if (foreground == 0 || !path.starts_with(setting("FAULT_PATH")) ||
      (error_number != 0 && !path.starts_with('/'))) {
    return false;
  }
  record(function + " " + path + (second.empty() ? "" : " " + second) + "\n");

  const std::string at = setting("FAULT_AT");
  const std::size_t colon = at.find(':');
  static std::atomic<bool> stuck = false;
  const bool counted =
      !at.empty() && (colon == std::string::npos || at.substr(0, colon) == function);
  const bool due = counted && ++count == std::stol(at.substr(colon + 1)) && is_first_to_fire();
  if (due && error_number == 0) send_signals(fault);
  if (due && !setting("FAULT_STICKY").empty()) stuck = true;
  errno = error_number;
  return (due || (stuck && function != "pread")) && error_number != 0;
}

void crawl(const char* microseconds, int fd) {
  if (!setting(microseconds).empty() && path_of(fd).starts_with(setting("FAULT_PATH")))
    ::usleep(std::stoul(setting(microseconds)));
}

void fall_into_trap(std::string_view message) {
  const std::string trap = setting("FAULT_MEMO");
  if (trap.empty() || ::getpid() == foreground) return;
  const std::string caught = trap + ".caught";
  std::string step;
  if (!(std::ifstream(trap) >> step) || !message.starts_with(R"({"step":")" + step + '"') ||
      ::rename(trap.c_str(), caught.c_str()) != 0)
    return;
  std::ofstream(caught) << ::getpid() << '\n';
  while (::access(caught.c_str(), F_OK) == 0) ::usleep(2000);
}

void watch_removal(int directory, const std::string& name) {
  if (setting("FAULT_REMOVAL").empty()) return;
  fails("remove", name.starts_with('/') ? name : path_of(directory) + "/" + name);
}

// It has no NSpid, and lists every thread of a child.
std::string as_gvisor_has_it(const std::string& path, std::string text) {
  if (const std::size_t at = text.find("NSpid:"); at != std::string::npos) text[at] = '-';
  if (!path.ends_with("/children")) return text;
  std::istringstream children(std::exchange(text, ""));
  std::error_code gone;
  for (std::string child; children >> child;) {
    for (const auto& thread : std::filesystem::directory_iterator("/proc/" + child + "/task", gone))
      text += thread.path().filename().string() + " ";
  }
  return text;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's are reserved names
extern "C" {

ssize_t pwrite(int fd, const void* data, size_t size, off_t offset) {
  crawl("FAULT_SLOW_US", fd);
  return fails("pwrite", path_of(fd)) ? -1 : next(::pwrite, "pwrite")(fd, data, size, offset);
}

ssize_t pread(int fd, void* data, size_t size, off_t offset) {
  crawl("FAULT_SLOW_READ_US", fd);
  return fails("pread", path_of(fd)) ? -1 : next(::pread, "pread")(fd, data, size, offset);
}

ssize_t write(int fd, const void* data, size_t size) {
  return fd > 2 && fails("write", path_of(fd)) ? -1 : next(::write, "write")(fd, data, size);
}

ssize_t read(int fd, void* data, size_t size) {
  static const auto kReal = next(::read, "read");
  const ssize_t count = kReal(fd, data, size);
  if (count <= 0 || setting("FAULT_DENY") != "gvisor" || !path_of(fd).starts_with("/proc/"))
    return count;
  auto* text = static_cast<char*>(data);
  return static_cast<ssize_t>(as_gvisor_has_it(path_of(fd), {text, text + count}).copy(text, size));
}

int access(const char* path, int mode) {
  const bool is_faked =
      setting("FAULT_DENY") == "gvisor" && std::string(path) == "/proc/sentry-meminfo";
  return is_faked ? 0 : next(::access, "access")(path, mode);
}

void _Exit(int status) {  // NOLINT(bugprone-reserved-identifier)
  while (!setting("FAULT_LINGER").empty() && ::access(setting("FAULT_LINGER").c_str(), F_OK) == 0)
    ::usleep(1000);
  ::_exit(status);
}

int fsync(int fd) { return fails("fsync", path_of(fd)) ? -1 : next(::fsync, "fsync")(fd); }

int ftruncate(int fd, off_t size) {
  return fails("ftruncate", path_of(fd)) ? -1 : next(::ftruncate, "ftruncate")(fd, size);
}

int fallocate(int fd, int mode, off_t offset, off_t size) {
  if (setting("FAULT_DENY") == "late" && (::fcntl(fd, F_GETFL, 0L) & O_DIRECT) != 0) {
    errno = EINVAL;
    return -1;
  }
  return fails("fallocate", path_of(fd)) ? -1
                                         : next(::fallocate, "fallocate")(fd, mode, offset, size);
}

int rename(const char* from, const char* to) {
  return fails("rename", from, to) ? -1 : next(::rename, "rename")(from, to);
}

int renameat2(int from_directory, const char* from, int to_directory, const char* to,
              unsigned flags) {
  if (setting("FAULT_DENY") == "exchange") {
    errno = EINVAL;
    return -1;
  }
  if (fails("exchange", from, to)) return -1;
  return next(::renameat2, "renameat2")(from_directory, from, to_directory, to, flags);
}

int remove(const char* path) {
  watch_removal(AT_FDCWD, path);
  return next(::remove, "remove")(path);
}

int unlink(const char* path) {
  watch_removal(AT_FDCWD, path);
  return next(::unlink, "unlink")(path);
}

int unlinkat(int directory, const char* name, int flags) {
  watch_removal(directory, name);
  return next(::unlinkat, "unlinkat")(directory, name, flags);
}

int fcntl(int fd, int command, ...) {
  va_list rest;
  va_start(rest, command);
  const long argument = va_arg(rest, long);
  va_end(rest);
  if (command == F_SETFL && (argument & O_DIRECT) != 0 && setting("FAULT_DENY") == "direct") {
    errno = EINVAL;
    return -1;
  }
  return next(::fcntl, "fcntl")(fd, command, argument);
}

// ckpt makes its ptrace calls, and sends its signals, through this.
long syscall(long number, ...) {
  va_list rest;
  va_start(rest, number);
  std::array<long, 6> a{};
  for (long& argument : a) argument = va_arg(rest, long);
  va_end(rest);
  if (number == SYS_ptrace && static_cast<int>(a[0]) != PTRACE_GETREGS) fails("ptrace", "-");
  if (number == SYS_ptrace && static_cast<int>(a[0]) == PTRACE_SECCOMP_GET_FILTER &&
      setting("FAULT_DENY") == "gvisor") {
    errno = EIO;
    return -1;
  }
  if (number == SYS_pidfd_send_signal) fails("signal", "-");
  // No guarded static: a thread that waits for its guard does so through this very function.
  static constinit std::atomic<long (*)(long, ...)> real = nullptr;
  if (real == nullptr) real = next(::syscall, "syscall");
  return real.load()(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}

// Each command to a tracker, and each batch of descriptors to a holder.
ssize_t send(int fd, const void* data, size_t size, int flags) {
  fall_into_trap({static_cast<const char*>(data), size});
  return next(::send, "send")(fd, data, size, flags);
}

ssize_t sendmsg(int fd, const msghdr* message, int flags) {
  int type = 0;
  socklen_t size = sizeof type;
  if (::getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &size) == 0 && type == SOCK_SEQPACKET)
    fails("sendmsg", "-");
  return next(::sendmsg, "sendmsg")(fd, message, flags);
}

// The simulated driver opens a socket for each checkpoint call.
int socket(int domain, int type, int protocol) {
  fails("socket", "-");
  return next(::socket, "socket")(domain, type, protocol);
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
