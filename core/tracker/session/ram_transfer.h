#pragma once

#include "core/tracker/tracker.h"

// Moves the survey's chunks between the GPUs and the arena, on the request's threads. Pinning the
// arena would take as long as the transfer, so each thread has two small pinned slots instead: it
// copies one while a kernel works on the other.
namespace ckpt::tracker {

/// Only the chunks that the arena lacks cross PCIe.
Failure save_to_ram(Tracker& tracker, const Request& request);
/// Makes the GPU memory anew as it goes.
Failure load_from_ram(Tracker& tracker, const Request& request);

}  // namespace ckpt::tracker
