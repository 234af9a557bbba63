#pragma once

#include "core/criu/pages.h"
#include "core/pipeline/stream_loader.h"

namespace ckpt {

/// For a pages file that ends too early.
Error short_pages_file(const std::string& name);

/// Passes the bytes of `runs` to `consume`, in their order and on the calling thread, with the
/// address of each part in place of its offset. The runs may be of several files, whose pieces
/// `pieces_of` gives. A chunk is read once, even if other pages lie between those that it serves.
void gather_pages(Pipeline& pipeline, RecordSource& source, const std::vector<PageRun>& runs,
                  const PiecesOfFile& pieces_of, std::size_t window_bytes, unsigned slots,
                  const Consumer& consume);

}  // namespace ckpt
