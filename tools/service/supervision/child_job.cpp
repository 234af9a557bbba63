#include "tools/service/supervision/child_job.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <array>
#include <thread>

#include "core/base/log.h"
#include "core/job/journal/signals.h"
#include "core/os/subprocess.h"
#include "core/reaper/protocol.h"

namespace ckpt {

Bytes reaper_library();

namespace service {
namespace {

constexpr int kCannotRun = 126;
// For a process such as `tee`, which ends by itself once it has written the job's last output.
constexpr Duration kOwnEndPatience(200);
constexpr Duration kTermPatience = std::chrono::seconds(5);

// A deleted file, which a snapshot holds, so that it outlasts an upgrade of ckpt. CRIU cannot
// restore a program that runs from a memfd.
UniqueFd reaper_program() {
  for (const char* directory : {"/var/tmp", "/tmp", "/dev/shm"}) {
    const Path path = Path(directory) / fmt::format("{}-{}", reaper::kName, random_id());
    const UniqueFd file = try_open(path, O_WRONLY | O_CREAT | O_EXCL);
    if (!file) continue;
    ::unlink(path.c_str());
    const Path handle = path_through(file.get());
    const Bytes program = reaper_library();
    if (::write(file.get(), program.data(), program.size()) == std::ssize(program) &&
        ::fchmod(file.get(), S_IRUSR | S_IXUSR) == 0 && ::access(handle.c_str(), X_OK) == 0)
      return open_file(handle, O_RDONLY);
  }
  throw Error(Outcome::kRefused,
              "the job's reaper can be run from none of /var/tmp, /tmp and /dev/shm",
              "Make one of them writable, with some room and without noexec.", ErrorId::kBadPath);
}

[[noreturn]] void become_job(const Command& command, const sigset_t& mask, int program) noexcept {
  sigset_t all;
  sigfillset(&all);
  ::sigprocmask(SIG_SETMASK, &all, nullptr);
  ::setsid();
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  const pid_t child = ::fork();
  if (child == 0) {
    ::setpgid(0, 0);
    ::sigprocmask(SIG_SETMASK, &mask, nullptr);
    log::if_fails(log::event, command.execute);
    std::_Exit(kCannotRun);
  }
  std::string name = reaper::kName;
  std::string pid = std::to_string(child);
  const std::array<char*, 3> arguments = {name.data(), pid.data(), nullptr};
  // It keeps only the standard streams, which is where a restore looks for them.
  for (const OpenFile& file : open_files_of(::getpid())) {
    if (file.fd > STDERR_FILENO) ::fcntl(file.fd, F_SETFD, FD_CLOEXEC);
  }
  if (child > 0 && ::chdir("/") == 0) ::fexecve(program, arguments.data(), environ);
  const Error error = os_error("start the job", errno);
  log::error(error.what(), error.remedy());
  if (child > 0) ::kill(child, SIGKILL);
  std::_Exit(kCannotRun);
}

std::vector<ProcessId> living_tree(pid_t top) {
  std::vector<ProcessId> tree;
  for (const pid_t pid : process_tree(top)) {
    if (const ProcessId id = status_or_blank(pid).id; is_alive(id)) tree.push_back(id);
  }
  return tree;
}

}  // namespace

ChildJob::ChildJob(Children& children, Command command, int notice)
    : children_(children), command_(std::move(command)), notice_(notice) {
  ::sigprocmask(SIG_SETMASK, nullptr, &mask_);
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
}

ProcessId ChildJob::start() {
  const UniqueFd program = reaper_program();
  Pipe started = make_pipe();
  note_strangers();
  child_ = ::fork();
  if (child_ < 0) throw os_error("start the job", errno);
  if (child_ == 0) become_job(command_, mask_, program.get());
  children_.expect(child_);
  // Until both programs have started, a snapshot would be of ckpt.
  started.write_end.reset();
  read_up_to(started.read_end.get(), 1, "from the job");
  sent_.clear();
  return top_ = status_or_blank(child_).id;
}

ProcessId ChildJob::adopt(pid_t restored) {
  top_ = {restored, status_or_blank(restored).id.start_time};
  child_ = children_.adopt(restored);
  for (const int signal : sent_) send(signal, false);
  return top_;
}

void ChildJob::send(int signal, bool to_group) {
  sent_.insert(signal);
  if (!is_alive(top_)) return;
  if (!to_group) {
    send_signal(top_, signal);
  } else if (trimmed(read_text(proc_path(top_.pid, "comm")).value_or("")) == reaper::kName) {
    ::sigqueue(top_.pid, signal, {.sival_int = reaper::kToGroup});
  } else {
    ::kill(-top_.pid, signal);
  }
}

bool ChildJob::was_told_to_end(int status) const {
  // A program that catches one of these often exits with a status of its own.
  return sent_.contains(status - 128) || sent_.contains(SIGINT) || sent_.contains(SIGTERM) ||
         sent_.contains(SIGQUIT);
}

// SIGTSTP would not do: the kernel drops it for a group that has no shell in its session.
void ChildJob::stop_with_us() const {
  const std::vector<ProcessId> tree =
      is_alive(top_) ? living_tree(top_.pid) : std::vector<ProcessId>();
  signal_all(tree, SIGSTOP);
  static_cast<void>(::raise(SIGSTOP));
  signal_all(tree, SIGCONT);
}

void ChildJob::look_around() {
  if (command_.meanwhile) command_.meanwhile();
  note_strangers();
}

void ChildJob::note_strangers() {
  const std::vector<pid_t> children = Children::all();
  if (!exists() || is_viable(top_)) strangers_ = {children.begin(), children.end()};
}

int ChildJob::end() {
  const bool is_killed = is_viable(top_);
  if (is_killed) signal_all(living_tree(top_.pid), SIGKILL);
  std::optional<int> status;
  while (!(status = children_.take_status(child_))) std::this_thread::sleep_for(Duration(1));
  end_leftovers(!is_killed);
  return shell_status(*status);
}

std::vector<ProcessId> ChildJob::leftovers() const {
  std::vector<ProcessId> found;
  for (const pid_t child : Children::all()) {
    if (strangers_.contains(child) || children_.is_expected(child) ||
        is_same_file(proc_path(child, "exe"), "/proc/self/exe"))
      continue;
    std::ranges::copy(living_tree(child), std::back_inserter(found));
  }
  return found;
}

// They would keep the GPU, ports and PIDs that the job needs to come back.
void ChildJob::end_leftovers(bool gently) {
  const auto are_gone_within = [this](Duration patience) {
    for (const Clock::time_point end = Clock::now() + patience; !leftovers().empty();
         std::this_thread::sleep_for(Duration(2))) {
      if (Clock::now() > end) return false;
    }
    return true;
  };
  if (gently && !are_gone_within(kOwnEndPatience)) {
    log::note("ending the processes that the job has left behind");
    signal_all(leftovers(), SIGTERM);
    are_gone_within(kTermPatience);
  }
  do {
    signal_all(leftovers(), SIGKILL);
  } while (!are_gone_within(kPollInterval));
  children_.reap();
}

}  // namespace service
}  // namespace ckpt
