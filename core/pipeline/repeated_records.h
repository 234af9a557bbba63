#pragma once

#include "core/pipeline/records.h"

namespace ckpt {

/// Has `chunks` keep in memory the records that `streams` need more than once, so that each is
/// read from storage once. Those with the most uses go first, and take at most three quarters of
/// `read_ahead`. Returns what is left of that.
std::uint64_t keep_repeated_records(StoredChunks& chunks, std::span<const StreamInfo> streams,
                                    std::uint64_t read_ahead);

}  // namespace ckpt
