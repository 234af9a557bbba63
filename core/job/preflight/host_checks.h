#pragma once

#include "core/job/preflight/survey.h"

// What this host must grant a command: privileges, the job to itself, and memory.
namespace ckpt {

/// Adds what keeps this process from working on others; `with_criu` needs more than the rest.
void check_privileges(const Context& context, bool with_criu, Blockers& blockers);
void require_privileges(const Context& context, bool with_criu);

/// The first step of a verb that pauses a running job. Other commands stay away from the job for as
/// long as the lock lives.
std::pair<JobLock, Survey> lock_running_job(const Context& context, pid_t pid, bool with_criu);

/// Adds a blocker if a GPU is so full that the job would not be let back onto it.
void check_restore_margin(const Survey& survey, Blockers& blockers);

inline constexpr const char* kUseStreamEngine = "Use the stream engine, or raise the memory limit.";
inline constexpr const char* kSuspendToDisk =
    "Raise the memory limit, or suspend to disk with --to DIR.";

/// Adds a blocker for each process that may not take as much RAM as the job holds GPU memory, less
/// `blank_bytes`. That is asked only if RAM is short.
void check_room_in_ram(const Context& context, const Survey& survey, const std::string& remedy,
                       Blockers& blockers, const std::function<std::uint64_t()>& blank_bytes = {});

/// Adds a blocker if a kill of ckpt's cgroup would spare the job, but take processes that it needs.
void check_shelter(pid_t job, Blockers& blockers);

/// Adds a blocker if no cgroup can hold `pid` still, as each copy of a migrating job must be.
void check_freezer(pid_t pid, Blockers& blockers);

/// In a cgroup that ckpt shares with the job, the kernel would kill the job to make room for it.
void check_room_for_buffers(const Context& context, const Survey& survey, Blockers& blockers);

}  // namespace ckpt
