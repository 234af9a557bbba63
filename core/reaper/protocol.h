#pragma once

// What ckpt and the reaper agree on. A reaper lives on in snapshots, so none of this may change.
namespace ckpt::reaper {

/// Its name, and its first argument. The second is the PID of the command.
inline constexpr const char* kName = "ckpt-reaper";

/// A signal that is queued with this value goes to the command's whole process group, as a
/// terminal's would. Any other goes to the command alone.
inline constexpr int kToGroup = 0x636b7074;

}  // namespace ckpt::reaper
