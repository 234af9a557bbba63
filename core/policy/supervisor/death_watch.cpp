#include "core/policy/supervisor/death_watch.h"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>

#include "core/os/subprocess.h"

namespace ckpt::supervisor {
namespace {

constexpr Duration kDeathLookInterval(500);
// Each takes a descriptor, of which a process usually has 1,024.
constexpr std::size_t kWatchedMax = 768;

// The kernel's struct pidfd_info, which older headers lack.
struct PidfdInfo {
  static constexpr std::uint64_t kExit = 8;

  std::uint64_t mask = kExit;
  std::array<std::uint32_t, 13> others{};
  std::int32_t wait_status = 0;
};
static_assert(sizeof(PidfdInfo) == 64);

// Empty for an end that is nothing unusual.
std::string manner_of_death(std::optional<int> status, bool is_saved) {
  if (!status) return is_saved ? "has ended" : "";
  if (WIFSIGNALED(*status))
    return WTERMSIG(*status) == SIGPIPE ? "" : "was killed by " + signal_name(WTERMSIG(*status));
  return is_saved && *status != 0 ? fmt::format("exited with {}", WEXITSTATUS(*status)) : "";
}

}  // namespace

std::optional<int> wait_status_of(ProcessId id, int handle) {
  // While it is a zombie, that is the last field here.
  const std::vector<std::string> fields = lines_of(proc_path(id.pid, "stat"), " \n");
  if (!fields.empty() && status_or_blank(id.pid).id == id)
    return static_cast<int>(leading_number(fields.back()).value_or(0));
  PidfdInfo info;
  if (::ioctl(handle, _IOWR(0xFF, 11, PidfdInfo), &info) != 0 ||
      (info.mask & PidfdInfo::kExit) == 0)
    return std::nullopt;
  return info.wait_status;
}

std::string signal_name(int signal) {
  const char* name = ::sigabbrev_np(signal);
  return name != nullptr ? fmt::format("SIG{}", name) : fmt::format("signal {}", signal);
}

void DeathWatch::look() {
  if (!is_alive(top_)) return;
  for (const pid_t pid : process_tree(top_.pid)) {
    if (pid == top_.pid || watched_.contains(pid) || watched_.size() == kWatchedMax) continue;
    const ProcessStatus status = status_or_blank(pid);
    if (status.has_ended()) continue;
    UniqueFd handle(static_cast<int>(::syscall(SYS_pidfd_open, pid, 0)));
    const std::string name(trimmed(read_text(proc_path(pid, "comm")).value_or("")));
    if (handle) watched_[pid] = {status.id, std::move(handle), name};
  }
}

void DeathWatch::look_if_due() {
  if (Clock::now() < look_due_) return;
  look();
  look_due_ = Clock::now() + kDeathLookInterval;
}

void DeathWatch::look_before_save() {
  look();
  for (auto& [pid, process] : watched_) process.is_saved = true;
}

std::vector<int> DeathWatch::descriptors() const {
  std::vector<int> descriptors;
  descriptors.reserve(watched_.size());
  for (const auto& [pid, process] : watched_) descriptors.push_back(process.handle.get());
  return descriptors;
}

std::vector<std::string> DeathWatch::deaths() {
  std::vector<std::string> deaths;
  std::erase_if(watched_, [&](const auto& entry) {
    const Watched& process = entry.second;
    if (!wait_readable(process.handle.get(), Duration(0))) return false;
    const std::string manner =
        manner_of_death(wait_status_of(process.id, process.handle.get()), process.is_saved);
    if (!manner.empty())
      deaths.push_back(fmt::format("process {} ({}) {}", entry.first, process.name, manner));
    return true;
  });
  return deaths;
}

}  // namespace ckpt::supervisor
