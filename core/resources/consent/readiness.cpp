#include "core/resources/consent/readiness.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <optional>

#include "core/base/log.h"
#include "core/base/wait.h"
#include "core/os/procfs.h"
#include "core/resources/identity/identity.h"

namespace ckpt {
namespace {

// The job waits for us to notice it.
constexpr Duration kReadinessPoll{1};
// For how long a process at the end of its step waits for the others.
constexpr Duration kStragglerPatience = std::chrono::seconds(2);
// Ranks are at most this far apart, when one queues its GPU's work ahead of another.
constexpr std::uint64_t kRankLeadMax = 16;
constexpr int kAimsMax = 3;

// What a process keeps in its file.
struct Readiness {
  std::uint64_t step = 0;
  std::uint64_t step_milliseconds = 0;
  std::uint64_t reached = 0;
  std::uint64_t ready = 0;
  std::uint64_t signal = 0;
  std::uint64_t answers = 0;
};

Readiness readiness_in(const JobMemfd& file) {
  Readiness read;
  return ::pread(file.fd.get(), &read, sizeof read, 0) == sizeof read ? read : Readiness();
}

// A process from which we await a number.
struct Awaited {
  const JobMemfd* file = nullptr;
  std::uint64_t number = 0;
};

bool is_running(pid_t pid) {
  const std::optional<ProcessStatus> status = process_status(pid);
  return status && !status->has_ended() && status->state != 'T';
}

template <typename IsLate>
void run_callbacks(const std::vector<JobMemfd>& files, IsLate is_late,
                   const Cancellation& cancellation) {
  std::vector<Awaited> told;
  for (const JobMemfd& file : files) {
    const Readiness now = readiness_in(file);
    if (is_caught_notice(file.owner, now.signal) &&
        ::tgkill(file.owner, file.owner, static_cast<int>(now.signal)) == 0)
      told.push_back({&file, now.answers});
  }
  const auto have_answered = [&] {
    std::erase_if(told, [](const Awaited& one) {
      return readiness_in(*one.file).answers != one.number || !is_running(one.file->owner);
    });
    return told.empty() || is_late();
  };
  poll_until(have_answered, "the job's callbacks", cancellation, kReadinessPoll);
  for (const Awaited& one : told) {
    log::note(fmt::format("process {} has not finished its callbacks within --lock-timeout",
                          one.file->owner));
  }
}

// Asks each process to stop at the first step that none of its fellow ranks has ended yet. A rank
// that stopped any sooner would leave the others waiting for it in the middle of their next step.
std::vector<Awaited> aim_at_next_step(const std::vector<JobMemfd>& files) {
  std::vector<Awaited> targets;
  for (const JobMemfd& file : files) {
    file.set_lock(F_UNLCK, 0, 0);
    if (const std::uint64_t step = readiness_in(file).step) targets.push_back({&file, step});
  }
  std::ranges::sort(targets, std::greater(), &Awaited::number);
  std::uint64_t leader = targets.empty() ? 0 : targets[0].number;
  for (Awaited& one : targets) {
    if (leader - one.number > kRankLeadMax) leader = one.number;
    one.number = leader + 1;
    one.file->set_lock(F_WRLCK, static_cast<off_t>(one.number), 0);
  }
  return targets;
}

template <typename IsLate>
bool await_step(const std::vector<JobMemfd>& files, IsLate is_late,
                const Cancellation& cancellation) {
  const auto has_ended_it = [](const Awaited& one) {
    return readiness_in(*one.file).step >= one.number;
  };
  std::vector<Awaited> targets = aim_at_next_step(files);
  // One of them may have passed that step just before we asked.
  for (int aims = 1; aims < kAimsMax && std::ranges::any_of(targets, has_ended_it); ++aims)
    targets = aim_at_next_step(files);

  const Clock::time_point start = Clock::now();
  std::optional<Clock::time_point> first_ready;
  const auto is_over = [&] {
    bool has_no_step = false;
    std::erase_if(targets, [&](const Awaited& one) {
      if (!is_running(one.file->owner)) return true;
      const Readiness now = readiness_in(*one.file);
      const double patience = 2 + (3e-3 * static_cast<double>(now.step_milliseconds));
      has_no_step |= now.reached < one.number && seconds_since(start) > patience;
      if (now.ready >= one.number && !first_ready) first_ready = Clock::now();
      return now.ready >= one.number;
    });
    return targets.empty() || has_no_step || is_late() ||
           (first_ready && Clock::now() - *first_ready > kStragglerPatience);
  };
  poll_until(is_over, "the job to end a step", cancellation, kReadinessPoll);
  if (targets.empty()) return true;
  log::note(fmt::format("process {} has ended no step in time, so the job is taken as it is",
                        targets[0].file->owner));
  return false;
}

}  // namespace

ReadyJob::ReadyJob(const std::vector<pid_t>& tree, Duration timeout,
                   const Cancellation& cancellation)
    : files_(open_job_memfds(tree, "ckpt-ready")) {
  std::erase_if(files_, [](const JobMemfd& file) { return !is_running(file.owner); });
  const Clock::time_point start = Clock::now();
  const auto is_late = [&] { return timeout != Duration(0) && Clock::now() - start > timeout; };
  run_callbacks(files_, is_late, cancellation);
  // The others may need those that have stopped, to finish their GPU's work.
  if (!await_step(files_, is_late, cancellation)) files_.clear();
}

}  // namespace ckpt
