#pragma once

#include <list>

#include "core/base/file.h"
#include "core/format/manifest.h"

namespace ckpt {

/// GPU memory with some of a process's chunks, decoded and as yet unchecked. Only its descriptor
/// keeps it on the card, so it needs no context, and ends with whoever has it.
struct FilledBlock {
  std::uint64_t bytes() const { return contents.size() * kChunkBytesMax; }

  std::uint32_t stream = 0;
  std::string gpu;             ///< Its UUID.
  std::vector<Hash> contents;  ///< Of each of its chunks. Zero for one that was not filled.
  UniqueFd memory;
};

/// In the order of their streams' chunks.
using FilledBlocks = std::list<FilledBlock>;

/// What `blocks` take of each GPU.
std::vector<GpuUse> room_of(const FilledBlocks& blocks);

/// Takes blocks from one process to another, by way of a third. They wait in the queue of a socket,
/// and are freed if nobody has its outlet any more.
struct BlockQueue {
  BlockQueue();

  static void send(int inlet, const FilledBlocks& blocks);
  /// All that wait there. It passes over a message that is not a block's.
  static FilledBlocks receive(int outlet);

  UniqueFd inlet;
  UniqueFd outlet;
};

}  // namespace ckpt
