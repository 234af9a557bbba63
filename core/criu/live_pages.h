#pragma once

#include <sys/types.h>

#include "core/pipeline/chunk_store.h"

namespace ckpt {

/// Reads a running process's memory, and gives `store` ahead of time the chunks that a dump would
/// have now. Nothing depends on their being right: one that differs by the dump is just not used.
/// A process that ends meanwhile is no error. Skips the rest once `is_enough`.
void store_pages_ahead(Pipeline& pipeline, pid_t pid, ChunkStore& store,
                       const std::function<bool()>& is_enough);

}  // namespace ckpt
