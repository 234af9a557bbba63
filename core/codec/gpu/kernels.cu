// The kernels' entry points. Clang compiles this to PTX, which the driver compiles for its GPU.

#include "core/codec/gpu/decode_kernel.h"
#include "core/codec/gpu/encode_kernel.h"
#include "core/codec/gpu/hash_kernel.h"
#include "core/codec/gpu/plan_kernel.h"

#define CKPT_KERNEL(threads, blocks) \
  extern "C" __attribute__((global, launch_bounds(threads, blocks))) void
#define CKPT_SHARED __attribute__((shared))

namespace ckpt::gpu {
namespace {

// Indexing by a variable would make each thread copy the whole argument to its own memory.
CKPT_DEVICE Transfer transfer_of(const CodeCall& call) {
  Transfer found{};
  CKPT_UNROLL
  for (std::uint32_t i = 0; i < kBatchChunksMax; ++i) {
    const Transfer& one = call.transfers[i];
    const bool is_ours = i == block_index() / kChunkTiles;
    found = {is_ours ? +one.chunk : +found.chunk, is_ours ? +one.payload : +found.payload,
             is_ours ? +one.payload_bytes : +found.payload_bytes};
  }
  return found;
}

}  // namespace

CKPT_KERNEL(kHashThreads, 2) ckpt_hash(HashCall call) {
  CKPT_SHARED xxh3::Shared shared;
  xxh3::hash(call, shared);
}

CKPT_KERNEL(kTileThreads, 2) ckpt_plan(CodeCall call) {
  CKPT_SHARED tile::PlanShared shared;
  tile::plan(transfer_of(call), shared);
}

CKPT_KERNEL(kTileThreads, 2) ckpt_encode(CodeCall call) {
  CKPT_SHARED tile::EncodeShared shared;
  tile::encode(transfer_of(call), call.compress != 0, shared);
}

CKPT_KERNEL(kTileThreads, 2) ckpt_decode(CodeCall call) {
  CKPT_SHARED tile::DecodeShared shared;
  tile::decode(transfer_of(call), shared);
}

}  // namespace ckpt::gpu
