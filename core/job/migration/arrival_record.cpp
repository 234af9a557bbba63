#include "core/job/migration/arrival_record.h"

#include <fcntl.h>
#include <fmt/core.h>

#include <algorithm>

#include "core/job/journal/signals.h"

namespace ckpt {

namespace {

// A record holds one of these words; the last two are followed by the job's PID.
constexpr std::string_view kPending = "pending";
constexpr std::string_view kAborted = "aborted";
constexpr std::string_view kGo = "go ";
constexpr std::string_view kRunning = "running ";

std::string state_in(const Path& record) {
  const std::string text = read_text(record).value_or("");
  return text.substr(0, text.find_last_not_of(" \n") + 1);
}

// In place, and all of one size within a sector, so that a full disk cannot keep it from changing.
void write_state(const Path& record, std::string_view state) {
  const UniqueFd fd = open_file(record, O_WRONLY | O_CREAT | O_NOFOLLOW);
  write_all(fd.get(), text_bytes(fmt::format("{:31}\n", state)), record);
  sync_file(fd.get(), record);
  sync_directory(record.parent_path());
}

HostLock lock_record(const Context& context, const Path& record) {
  return HostLock::acquire("migration-" + record.filename().string(),
                           "another ckpt command to finish with the migration",
                           context.cancellation());
}

bool is_whole(const Journal& journal) {
  return !journal.processes.empty() && is_viable(journal.processes[0]) &&
         std::ranges::all_of(journal.processes, is_viable);
}

}  // namespace

bool expect_arrival(const Context& context, const Path& record) {
  const HostLock lock = lock_record(context, record);
  if (!state_in(record).empty()) return false;
  write_state(record, kPending);
  return true;
}

void complete_arrival(const Context& context, Journal& journal) {
  freeze_job(context, journal);
  const HostLock lock = lock_record(context, journal.arrival);
  if (state_in(journal.arrival) != kPending) {
    throw Error(Outcome::kUndone, "the migration was called off", "The job runs on at its source.",
                ErrorId::kMigrationFailed);
  }
  if (!is_whole(journal)) {
    throw Error(Outcome::kUndone, "a process of the job died while it was being restored",
                "See dmesg there.", ErrorId::kJobDied);
  }
  write_state(journal.arrival, kPending);  // its age is now that of the READY

  context.journals.advance(journal, JobState::kArrived);
}

bool is_called_off(const Path& record) { return state_in(record) == kAborted; }

std::optional<Journal> find_arrival(const Context& context, const Path& record) {
  for (const Journal& journal : context.journals.all()) {
    if (journal.state == JobState::kArrived && journal.arrival == record) return journal;
  }
  return std::nullopt;
}

Decision decide_arrival(const Context& context, const Path& record, bool go) {
  const HostLock lock = lock_record(context, record);
  const std::optional<Journal> journal = find_arrival(context, record);
  const bool can_run = journal && is_whole(*journal);
  std::string state = state_in(record);
  const auto become = [&](std::string next) {
    write_state(record, next);
    state = std::move(next);
  };
  if (state == kPending && go && can_run) become(fmt::format("{}{}", kGo, journal->top_process()));
  if (state == kPending || (state.empty() && !go)) become(std::string(kAborted));
  // After an earlier GO, some of its processes may have come and gone.
  if (state.starts_with(kGo) && journal && is_viable(journal->processes.at(0))) {
    continue_job(*journal);
    become(fmt::format("{}{}", kRunning, journal->top_process()));
  }

  if (state == kAborted) {
    for (const Journal& left : context.journals.all()) {
      // A restore that is still at work ends its job itself.
      if (left.arrival == record && (left.state == JobState::kArrived || !left.is_locked()))
        end_job(context, left);
    }
    return {Decision::State::kAborted};
  }
  // Without a record, or with a GO that nothing is left of, the job may or may not have run.
  if (!state.starts_with(kRunning)) return {};
  if (journal) context.journals.close(*journal, context.drafts);
  return {Decision::State::kRunning,
          static_cast<pid_t>(leading_number(state.substr(kRunning.size())).value_or(0))};
}

}  // namespace ckpt
