#pragma once

#include <string>
#include <vector>

#include "core/format/extent.h"
#include "core/format/manifest.h"

namespace ckpt {

inline constexpr std::size_t kIndexHeaderBytes = 16;
inline constexpr std::uint64_t kIndexBytesMax = kIndexHeaderBytes + kExtentsMax * sizeof(Extent);

/// Whether a record, or a run of them that is no bigger than one may be, could be there.
bool lies_in_pack(const RecordLocation& record, const Manifest& manifest);

/// Names the index file after `id`, and notes its size and hash in `manifest`. The manifest thus
/// becomes that of a new writing, which has the current format even if it copies an older one.
void describe_index(Manifest& manifest, const std::string& id, Bytes index);

/// The index file for `extents`, which must be in index order.
std::vector<std::byte> serialize_index(std::span<const Extent> extents);

/// Checks `file` against `manifest`: its checksum, its order, and that every extent lies within
/// its stream and its pack. Throws a kDamaged error that names `name`.
std::vector<Extent> parse_index(Bytes file, const Manifest& manifest, const std::string& name);

}  // namespace ckpt
