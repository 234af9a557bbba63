#pragma once

#include <algorithm>
#include <array>
#include <optional>

// The journal's state machine. A verb enters a state before it does what the state allows, so if
// its worker dies at any moment, the row of the last state written says what is true and what
// `recover` does.
namespace ckpt {

enum class JobState { kPausing, kSuspended, kEnding, kBuilding, kStopped, kCommitted, kArrived };

enum class Recovery {
  /// Calls off any migration, waits for CRIU to let go, finishes a checkpoint that is under way,
  /// puts the state back on the GPU, unlocks, and deletes what the command had made.
  kRollBack,
  kContinue,     ///< Sends SIGCONT, and goes on as kRollBack.
  kEndIfBroken,  ///< As kContinue if every process still lives, and otherwise as kEnd.
  kEnd,          ///< Kills what is left, and names the snapshot to restore.
  kAskTarget,    ///< Says GO again. Ends the job if it runs there; if it never will, kContinue.
  kAwaitSource,  ///< Does nothing without --force, since the source may still run the job.
};

struct StateRule {
  const char* stored_as;  ///< In the journal's file, which later releases read.
  const char* status;     ///< What `ckpt status` calls it when no command is at work.
  bool is_synced;         ///< Only a promise to another host must outlast this one's crash.
  std::array<std::optional<JobState>, 3> next;
  Recovery recovery;
};

/// In the order of JobState. `save`, `suspend` and `migrate` start at kPausing, and `restore` at
/// kBuilding. From any state, the journal is closed once the job runs or is gone.
inline constexpr std::array<StateRule, 7> kStateRules = {{
    // kPausing: the job may be locked, off its GPUs or frozen by CRIU, and is to run on. Each chunk
    // of its GPU state is on the GPU, in the job, or in one of the journal's directories.
    {"pausing",
     "interrupted",
     false,
     {JobState::kSuspended, JobState::kEnding, JobState::kStopped},
     Recovery::kRollBack},
    // kSuspended: the GPU state is whole, in the job or in `source`. The job runs on when asked to.
    {"suspended", "suspended", false, {JobState::kPausing}, Recovery::kRollBack},
    // kEnding: the snapshot is durable, and some of the job's processes may have been stopped
    // or killed.
    {"ending", "interrupted", false, {}, Recovery::kEndIfBroken},
    // kBuilding: CRIU is restoring. Whatever exists has run none of the job's code, or cannot be
    // completed from this host alone.
    {"building", "interrupted", false, {JobState::kStopped, JobState::kArrived}, Recovery::kEnd},
    // kStopped: as kPausing, and the processes may have had SIGSTOP from ckpt or CRIU.
    {"built", "interrupted", false, {JobState::kCommitted, JobState::kEnding}, Recovery::kContinue},
    // kCommitted: the job is stopped here and whole at the peer, which may have been told to run.
    {"committed", "leaving", true, {JobState::kStopped}, Recovery::kAskTarget},
    // kArrived: the job is whole and stopped here, and runs only once its source says GO.
    {"arrived", "arriving", false, {}, Recovery::kAwaitSource},
}};

constexpr const StateRule& rule_of(JobState state) {
  return kStateRules.at(static_cast<std::size_t>(state));
}

constexpr bool may_follow(JobState state, JobState next) {
  return std::ranges::count(rule_of(state).next, std::optional(next)) > 0;
}

}  // namespace ckpt
