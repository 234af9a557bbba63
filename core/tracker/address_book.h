#pragma once

// After a move, a job on several nodes still has their former addresses in its memory. A restore
// lists them in a file, by which the tracker changes the job's calls to bind and connect. Trackers
// in stored snapshots read that file too, so its form is fixed.
//
// The first line is ckpt's own. Each other line is "FORMER PORT PRESENT", and the first that fits
// counts. A port of 0 is for bind, and any other for a connection to that port.
namespace ckpt::tracker {

inline constexpr const char* kAddressBooks = "/run/ckpt-nodes";
/// The name of the job's file there, which does not exist before its first restore.
inline constexpr const char* kAddressBookVariable = "CKPT_ADDRESS_BOOK";

}  // namespace ckpt::tracker
