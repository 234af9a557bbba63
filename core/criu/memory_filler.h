#pragma once

#include "core/criu/pages.h"
#include "core/pipeline/stream_loader.h"

namespace ckpt {

/// The pieces of a pages file that hold any part of `runs`.
std::vector<Piece> pieces_touching(std::vector<Piece> pieces, const std::vector<PageRun>& runs);

/// Writes the `runs` of the pages file that `loader` reads into their processes, each chunk from
/// the worker that decoded it. The processes must not be running their own code.
void fill_memory(StreamLoader& loader, const std::vector<PageRun>& runs, unsigned threads,
                 const Cancellation& cancellation);

}  // namespace ckpt
