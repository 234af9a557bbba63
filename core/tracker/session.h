#pragma once

// The thread that takes one ckpt's commands, from ckpt_tracker_connect until its socket closes.
// What it holds besides the job's state ends with it, so a ckpt that dies leaves only a closed
// gate.
namespace ckpt::tracker {

/// For a child of fork, which has no such thread.
void close_session_descriptors();

}  // namespace ckpt::tracker
