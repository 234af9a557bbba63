#include "core/tracker/session/kernel_check.h"

#include <algorithm>

#include "core/tracker/memory/owned.h"

namespace ckpt::tracker {
namespace {

// Tiles of bf16, fp16, fp32, noise and zeros in turn, with exponents that fall off as real ones do.
void fill_with_samples(MutableBytes chunk) {
  std::uint32_t state = 1;
  for (std::size_t at = 0; at < chunk.size(); at += 2) {
    state = state * 1664525 + 1013904223;
    const std::uint32_t noise = state >> 16U;
    const auto exponent = static_cast<std::uint32_t>(std::countl_zero(state * 2654435761U | 1U));
    const std::uint32_t bf16 = (noise & 0x807fU) | (120 - exponent) << 7U;
    const std::array<std::uint32_t, 5> kinds = {bf16, (noise & 0x83ffU) | (31 - exponent) << 10U,
                                                at % 4 == 0 ? noise : bf16, noise, 0};
    store(chunk.subspan(at),
          static_cast<std::uint16_t>(kinds[at / cascade::kTileBytes % kinds.size()]));
  }
}

}  // namespace

Failure check_kernels(Gpus& gpus, std::uint32_t gpu) {
  constexpr std::size_t kCopy = gpu::kChunkBytes;
  constexpr std::size_t kPayload = 2 * kCopy;
  constexpr std::size_t kTable = kPayload + kSlotBytes;
  constexpr std::size_t kDigests = kTable + 64;
  using Digests = std::array<gpu::Digest, 3>;
  PinnedMemory memory;
  CKPT_TRY(memory.open(gpus[gpu], kDigests + sizeof(Digests)));
  const MutableBytes bytes = memory.bytes();
  const Address start = memory.address();
  fill_with_samples(bytes.first(kCopy));

  Queues queues(gpus);
  CKPT_TRY(queues.encode(gpu, {{{start, start + kPayload}}, 1, 1}));
  CKPT_TRY(queues.wait());
  const std::uint32_t size = std::min(encoded_bytes(bytes.subspan(kPayload)), gpu::kChunkBytes);
  CKPT_TRY(queues.decode(gpu, {{{start + kCopy, start + kPayload, size}}, 1}));
  store(bytes.subspan(kTable), std::array{start, start + kCopy, start + kPayload});
  CKPT_TRY(queues.hash(gpu, {start + kTable, start + kDigests, 3}));
  CKPT_TRY(queues.wait());

  const auto digests = load<Digests>(bytes.subspan(kDigests));
  const bool is_right = std::memcmp(bytes.data(), &bytes[kCopy], kCopy) == 0 &&
                        digests[0] == digests[1] && digests[0] != digests[2] &&
                        digests[0].is_zero == 0;
  return is_right ? Failure() : Failure{kWrongKernels, "the kernels' self-test"};
}

}  // namespace ckpt::tracker
