#pragma once

#include "core/codec/planes.h"

namespace ckpt {

/// How a block of bytes is likely to compress best.
struct Guess {
  /// The block repeats itself, as heaps, text, masks and sparse tensors do, so it needs zstd's
  /// match search and the other members do not apply.
  bool repetitive = false;
  Layout layout;
  /// Which planes an entropy coder would shrink enough to be worth its time.
  std::array<bool, Layout::kWidthMax> gains{};
};

/// Looks at a few KiB spread over `block`. Tells bf16 and fp32 (rotated), fp16, fp8 (one plane)
/// and noise (no plane gains) apart by the entropy of their planes.
Guess guess_layout(Bytes block);

}  // namespace ckpt
