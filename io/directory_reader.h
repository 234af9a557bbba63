#pragma once

#include "io/pack_io.h"

namespace ckpt {

/// Opens the snapshot directory at `location`, as Storage::open does.
Snapshot open_directory(PackIo& io, const Path& location, Trust trust);

/// Nothing if no snapshot is there. Throws if its manifest cannot be read.
std::optional<Summary> read_summary(const Path& location);

/// The manifest alone, if `location` has an intact one.
std::optional<Manifest> try_read_manifest(const Path& location) noexcept;

}  // namespace ckpt
