#pragma once

#include <optional>
#include <string>

#include "core/base/cancellation.h"
#include "core/base/file.h"

// A freezer is a frozen cgroup of ckpt's making, just below a process's own, so that the limits of
// that one still hold. Unlike SIGSTOP it outlasts SIGCONT, and unlike ptrace it outlasts ckpt.
namespace ckpt {

/// For the directory of any cgroup, of either version. Its processes freeze a moment after it is
/// set.
bool is_set_frozen(const Path& cgroup);
void set_frozen(const Path& cgroup, bool is_frozen);
bool has_frozen(const Path& cgroup);

/// Where the process's freezer called `name` would be. Nothing if none can be made from here.
std::optional<Path> freezer_for(pid_t pid, const std::string& name);

/// Makes the freezer if need be, moves the process in, and waits until it is frozen.
void freeze(pid_t pid, const Path& freezer, const Cancellation& cancellation);

/// Lets its processes go back to their own cgroup, and removes it. It need not exist.
void thaw(const Path& freezer) noexcept;

}  // namespace ckpt
