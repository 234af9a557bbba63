#pragma once

#include <array>

#include "core/base/file.h"

namespace ckpt {

/// The secret that two peers share, or that snapshots are encrypted with. Whoever has it can read
/// those snapshots, and run programs as root wherever they are restored.
using Key = std::array<unsigned char, 32>;

/// The file that $CKPT_ENCRYPT_KEY names; nothing if it is not set. Refuses a blank one, which is
/// how a missing secret looks.
std::optional<Path> encryption_key_of_environment();

/// Writes a new key to a new, owner-only file.
void generate_key(const Path& path);
/// Refuses a file that is not 64 hex digits, give or take white space and a byte order mark.
/// Nothing for an empty path.
std::optional<Key> key_in(const Path& path);

}  // namespace ckpt
