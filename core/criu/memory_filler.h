#pragma once

#include "core/criu/random_state.h"
#include "core/pipeline/stream_loader.h"

namespace ckpt {

/// The pieces of a pages file that hold any part of `runs`.
std::vector<Piece> pieces_touching(std::vector<Piece> pieces, const std::vector<PageRun>& runs);

/// Writes the `runs` of the pages file that `loader` reads into their processes, each chunk from
/// the worker that decoded it. The processes must not be running their own code.
void fill_memory(StreamLoader& loader, const std::vector<PageRun>& runs, RandomState& random,
                 unsigned threads, const Cancellation& cancellation);

/// Has a process that waits in CRIU's code make `calls`.
void make_memory_calls(pid_t pid, const std::vector<MemoryCall>& calls);

}  // namespace ckpt
