#include "core/job/arrival.h"

#include <fmt/core.h>

#include <algorithm>
#include <csignal>

#include "core/job/recover.h"

namespace ckpt {

namespace {

// A record holds one of these words; the last two are followed by the job's PID.
constexpr std::string_view kPending = "pending";
constexpr std::string_view kAborted = "aborted";
constexpr std::string_view kGo = "go ";
constexpr std::string_view kRunning = "running ";

HostLock lock_record(const Path& record) {
  WaitNotice notice("another ckpt command to finish with the migration");
  for (;; notice.tick()) {
    if (auto lock = HostLock::try_acquire("migration-" + record.filename().string()))
      return std::move(*lock);
    std::this_thread::sleep_for(kPollInterval);
  }
}

bool is_whole(const Journal& journal) {
  return !journal.processes.empty() && is_viable(journal.processes[0]) &&
         std::all_of(journal.processes.begin(), journal.processes.end(), is_viable);
}

}  // namespace

bool expect_arrival(const Path& record) {
  const HostLock lock = lock_record(record);
  if (read_text(record)) return false;
  replace_text(record, kPending, true);
  return true;
}

void complete_arrival(Journal& journal) {
  const HostLock lock = lock_record(journal.arrival);
  if (read_text(journal.arrival) != kPending) {
    throw Error(Outcome::kUndone, "the migration was called off", "The job runs on at its source.");
  }
  std::erase_if(journal.processes, [](ProcessId id) { return !is_alive(id); });  // its own zombies
  journal.step = Journal::Step::kArrived;
  journal.write();
}

std::optional<Journal> find_arrival(const Path& record) {
  for (const Journal& journal : Journal::all()) {
    if (journal.step == Journal::Step::kArrived && journal.arrival == record) return journal;
  }
  return std::nullopt;
}

Decision decide_arrival(Storage& storage, const Path& record, bool go) {
  const HostLock lock = lock_record(record);
  const std::optional<Journal> journal = find_arrival(record);
  const bool can_run = journal && is_whole(*journal);
  std::string state = read_text(record).value_or("");
  const auto become = [&](std::string next) {
    replace_text(record, next, true);
    state = std::move(next);
  };
  if (state == kPending && go && can_run) become(fmt::format("{}{}", kGo, journal->top_process()));
  if (state == kPending || (state.empty() && !go)) become(std::string(kAborted));
  if (state.starts_with(kGo) && can_run) {
    for (const ProcessId& id : journal->processes) send_signal(id, SIGCONT);
    become(fmt::format("{}{}", kRunning, journal->top_process()));
  }

  if (state == kAborted) {
    if (journal) end_job(storage, *journal);
    return {Decision::State::kAborted};
  }
  // Without a record, or with a GO that nothing is left of, the job may or may not have run.
  if (!state.starts_with(kRunning)) return {};
  if (journal) journal->close(storage);
  return {Decision::State::kRunning,
          static_cast<pid_t>(leading_number(state.substr(kRunning.size())).value_or(0))};
}

}  // namespace ckpt
