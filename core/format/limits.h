#pragma once

#include "core/base/bytes.h"

// The bounds of docs/format.md. Readers check them before they allocate anything.
namespace ckpt {

/// The format that ckpt writes. It also reads format 1, which lacks Encoding::kCascade, device
/// memory, saved files and labels.
inline constexpr std::uint32_t kFormatVersion = 2;

inline constexpr std::size_t kChunkBytesMax = 2 * kMiB;
/// Records start and end on this boundary, which suits O_DIRECT on every common device.
inline constexpr std::size_t kRecordAlignment = 4 * kKiB;
inline constexpr std::size_t kRecordBytesMax = kChunkBytesMax + kRecordAlignment;

inline constexpr std::uint64_t kPackBytesMax = kGiB;
inline constexpr std::uint64_t kStreamBytesMax = std::uint64_t{1} << 46U;
inline constexpr std::size_t kManifestBytesMax = 32 * kMiB;
inline constexpr std::size_t kExtentsMax = std::size_t{1} << 24U;
inline constexpr std::size_t kStreamsMax = std::size_t{1} << 17U;
inline constexpr std::size_t kPacksMax = std::size_t{1} << 16U;
inline constexpr std::size_t kGpusMax = 256;
inline constexpr std::size_t kProcessesMax = 4096;
inline constexpr std::size_t kSavedPathsMax = 1024;
inline constexpr std::size_t kSavedFilesMax = 50'000;
inline constexpr std::size_t kLabelsMax = 32;
inline constexpr std::size_t kLabelBytesMax = 2 * kKiB;  ///< Of all keys and values together.

}  // namespace ckpt
