#pragma once

#include <optional>

#include "core/base/bytes.h"
#include "core/codec/cascade/layout.h"
#include "core/codec/cascade/levels.h"

// Encoding::kCascade on the CPU: fixed-width codes for the exponents of bf16, fp16 and fp32. It
// gives the same bytes as the GPU's kernels. Any thread may call these.
namespace ckpt::cascade {

/// The fastest that this processor can run.
const LevelCoder& best_levels();

/// Encodes `plain`, a whole number of tiles. Returns the payload's size, or nothing if it does not
/// fit. It is safe, though useless, for another process to change `plain` meanwhile.
std::optional<std::size_t> encode(Bytes plain, MutableBytes payload,
                                  const LevelCoder& levels = best_levels());

/// False if `payload` is malformed or of another length than `plain`.
[[nodiscard]] bool decode(Bytes payload, MutableBytes plain,
                          const LevelCoder& levels = best_levels());

}  // namespace ckpt::cascade
