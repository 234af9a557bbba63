#pragma once

#include "io/pack_io.h"

namespace ckpt {

/// Opens the snapshot directory at `directory`, as Repository::open does.
Snapshot open_directory(PackIo& io, const Path& directory, Trust trust);

/// Nothing if no snapshot is there. Throws if its manifest cannot be read.
std::optional<Summary> read_summary(const Path& directory);

/// The manifest alone, if `directory` has an intact one.
std::optional<Manifest> try_read_manifest(const Path& directory) noexcept;

}  // namespace ckpt
