#pragma once

#include <cstddef>
#include <cstdint>

#include "core/codec/cascade/layout.h"

// How the GPU's kernels are called. Every chunk is kChunkBytes long and aligned to that. A kernel
// takes one of the structs below, by value, as its only argument. Addresses are the GPU's. All but
// those of chunks may be of pinned host memory, so the kernels need no GPU memory of their own.
namespace ckpt::gpu {

inline constexpr std::uint32_t kChunkBytes = 2U << 20U;
inline constexpr std::uint32_t kChunkTiles = kChunkBytes / cascade::kTileBytes;
inline constexpr std::uint32_t kBatchChunksMax = 16;
inline constexpr std::uint32_t kHashThreads = 256;
/// One for each group of a tile.
inline constexpr std::uint32_t kTileThreads = 512;

/// XXH3-128 of a chunk, and its zero test.
struct Digest {
  std::uint64_t low;
  std::uint64_t high;
  std::uint64_t is_zero;

  friend constexpr bool operator==(const Digest& a, const Digest& b) {
    return a.low == b.low && a.high == b.high && a.is_zero == b.is_zero;
  }
};

struct HashCall {
  std::uint64_t chunks;   ///< `count` addresses, of 8 bytes each.
  std::uint64_t digests;  ///< `count` Digests.
  std::uint32_t count;
};

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array is not for the GPU

/// What the plan kernel leaves for the encode kernel, and that one for the host.
struct Plan {
  cascade::TileHeader headers[kChunkTiles];
  std::uint32_t tile_bytes[kChunkTiles];
  std::uint32_t payload_bytes;
};

/// One chunk on its way to or from a payload of Encoding::kCascade, or of kRaw if that is
/// kChunkBytes long.
struct Transfer {
  std::uint64_t chunk;
  /// Aligned to 32 bytes. For encoding it has room for kChunkBytes, and then for a Plan.
  std::uint64_t payload;
  std::uint32_t payload_bytes;  ///< For decoding. 0 fills the chunk with zeros.
};

/// Encoding leaves a chunk raw if it does not shrink. Decoding reads only the payload and writes
/// only the chunk, whatever the payload holds; a hash tells whether the result is right.
struct CodeCall {
  Transfer transfers[kBatchChunksMax];
  std::uint32_t count;
  std::uint32_t compress;  ///< 0 encodes every chunk raw, and needs no plan.
};
// NOLINTEND(modernize-avoid-c-arrays)

/// The encode kernel follows the plan kernel on one stream, with the same call.
enum class Kernel { kHash, kPlan, kEncode, kDecode };
inline constexpr std::size_t kKernels = 4;

struct Launch {
  const char* name;
  std::uint32_t blocks;
  std::uint32_t threads;
};

constexpr Launch launch_of(Kernel kernel, std::uint32_t chunks) {
  if (kernel == Kernel::kHash) return {"ckpt_hash", chunks, kHashThreads};
  return {kernel == Kernel::kPlan     ? "ckpt_plan"
          : kernel == Kernel::kEncode ? "ckpt_encode"
                                      : "ckpt_decode",
          chunks * kChunkTiles, kTileThreads};
}

}  // namespace ckpt::gpu
