#pragma once

#include "core/job/context.h"

// Keeping and finding the GPU state of a job whose command did not finish.
namespace ckpt {

/// Keeps what is left of an abandoned checkpoint: in memory of the job's, which does not
/// depend on the storage that may just have failed, and beyond the budget in files. Refuses unless
/// the storage has the key of the command that began it.
void rescue_checkpoint(const Context& context, GpuEngine& engine, Journal& journal);

/// The chunks of the engine's external streams, of which there must be some: from `from`, or from
/// wherever the journal says. A missing one never passes for zeros.
StoredChunks find_external_chunks(const Context& context, const GpuEngine& engine,
                                  const Journal& journal, const std::optional<Path>& from);

}  // namespace ckpt
