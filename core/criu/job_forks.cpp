#include "core/criu/job_forks.h"

#include <fmt/core.h>
#include <sys/socket.h>

#include <cerrno>

#include "core/base/log.h"
#include "core/base/scope_exit.h"
#include "core/os/host.h"
#include "core/os/unix_socket.h"
#include "core/probe/fork_protocol.h"

namespace ckpt {
namespace {

constexpr const char* kToProbe = "ckpt's plugin for CRIU";
static_assert(sizeof(AddressRange) == sizeof(probe::Range));

}  // namespace

JobForks::JobForks(Pipeline& pipeline, pid_t root, bool is_outside, const LatePlan& plan,
                   std::uint64_t left_bytes_max)
    : pipeline_(pipeline),
      root_(root),
      is_outside_(is_outside),
      plan_(plan),
      left_bytes_max_(left_bytes_max) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    throw os_error("create a socket", errno);
  ours_ = UniqueFd(ends[0]);
  theirs_ = UniqueFd(ends[1]);
  server_.start([this] { serve(); });
}

JobForks::~JobForks() {
  ::shutdown(ours_.get(), SHUT_RDWR);
  // So that the kernel frees them all at once.
  let_go();
  const std::lock_guard lock(mutex_);
  is_closed_ = true;
  closing_.notify_all();
}

void JobForks::let_go() const {
  const std::lock_guard lock(mutex_);
  for (const auto& [pid, fork] : forks_) fork->let_go();
}

bool JobForks::receive(MutableBytes into) const {
  return read_up_to(ours_.get(), into, kToProbe) == into.size();
}

// After a failure, CRIU dumps the remaining processes whole.
void JobForks::serve() {
  const ScopeExit hang_up([&] { ::shutdown(ours_.get(), SHUT_RDWR); });
  try {
    for (pid_t asked = 0; receive(std::as_writable_bytes(std::span(&asked, 1)));) answer(asked);
  } catch (const Error& error) {
    log::detail(error.what());
  }
}

void JobForks::answer(pid_t asked) {
  const Clock::time_point start = Clock::now();
  if (pids_.empty()) {
    pids_ = process_tree(root_);
    for (const pid_t pid : pids_) ours_by_crius_[is_outside_ ? pid : inner_id(pid)] = pid;
    const std::uint64_t room = plan_.room_for_forks(pids_);
    const std::lock_guard lock(mutex_);
    room_ = room;
    if (room > 0) watcher_.start([this] { watch_memory(); });
  }
  const pid_t pid = ours_by_crius_[asked];
  const bool is_wanted = room() > 0 && pid != 0 && LatePlan::is_worth_forking(pid);
  write_all(ours_.get(), bytes_of(is_wanted), kToProbe);
  std::array<std::byte, 1> is_made{};
  if (!is_wanted || !receive(is_made)) return;
  if (is_made[0] == std::byte{0})
    return log::detail(fmt::format("process {} cannot fork, so its memory is copied", pid));
  pipeline_.monitor().trace().span(Stage::kCriu, "fork", start);

  const Clock::time_point forked = Clock::now();
  UniqueFd memory = receive_descriptor(ours_.get());
  auto fork = std::make_unique<ForkedMemory>(pipeline_, pid, std::move(memory),
                                             receive_descriptor(ours_.get()));
  std::uint64_t taken = 0;
  for (const AddressRange& pages : fork->pages()) taken += pages.bytes();
  const Path status = proc_path(pid, "status");
  const std::uint64_t left =
      minus_or_zero(resident_memory(pid) + kKiB * keyed_number(status, "HugetlbPages").value_or(0),
                    taken + kKiB * keyed_number(status, "RssShmem").value_or(0));
  std::span<const AddressRange> ranges;
  if (const std::lock_guard lock(mutex_); taken > 0 && left <= left_bytes_max_ && !was_short_) {
    left_bytes_max_ -= left;
    ranges = fork->ranges();
    forks_[inner_id(pid)] = std::move(fork);
    log::detail(fmt::format("{} of process {} waits in a fork", format_size(taken), pid));
  }
  write_all(ours_.get(), bytes_of(std::uint64_t{ranges.size()}), kToProbe);
  write_all(ours_.get(), std::as_bytes(ranges), kToProbe);
  pipeline_.monitor().trace().span(Stage::kCriu, "scan", forked);
}

// There was room for the job to rewrite all that it had. But it may also grow, and so may others.
void JobForks::watch_memory() {
  constexpr std::uint64_t kTakenPerMillisecondMax = 32 * kMiB;
  const std::uint64_t reserve = LatePlan::reserve_beside(room());
  for (;;) {
    const std::uint64_t free = least_free_memory(pids_);
    std::unique_lock lock(mutex_);
    if (free < reserve) {
      was_short_ = true;
      lock.unlock();
      return let_go();
    }
    const Duration safe(std::clamp<std::uint64_t>(free / kTakenPerMillisecondMax / 2, 2, 100));
    if (closing_.wait_for(lock, safe, [&] { return is_closed_; })) return;
  }
}

const ForkedMemory* JobForks::of(pid_t inner) const {
  const std::lock_guard lock(mutex_);
  const auto found = forks_.find(inner);
  return found != forks_.end() ? found->second.get() : nullptr;
}

std::uint64_t JobForks::room() const {
  const std::lock_guard lock(mutex_);
  return room_;
}

Error JobForks::loss() const {
  const std::lock_guard lock(mutex_);
  return {Outcome::kUndone,
          was_short_ ? "memory ran short while the snapshot was being written, so ckpt gave up its "
                       "copy of the job's memory; the job runs on"
                     : "ckpt could not read its copy of the job's memory; the job runs on",
          "Save it again. With --host-mem 0 there is no such copy, and the job stays paused while "
          "it is written.",
          was_short_ ? ErrorId::kMemoryRanShort : ErrorId::kNoMemory};
}

}  // namespace ckpt
