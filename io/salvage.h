#pragma once

#include "io/pack_io.h"

// Keeping and finding records when a save has gone wrong.
namespace ckpt {

/// See Drafts::open_rescue.
std::unique_ptr<RecordSink> make_rescue_sink(std::vector<RescueFile> files);

/// Rebuilds an index from the records in `packs`, which may have holes and torn records. Where a
/// write was stored twice, an intact copy wins.
StoredChunks scan_packs(PackIo& io, std::vector<PackFile> packs, const OpenRecord& open = nullptr);

}  // namespace ckpt
