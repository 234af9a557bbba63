#pragma once

#include <array>

#include "core/base/file.h"

namespace ckpt {

/// The secret that two peers share. Whoever has it can read every snapshot on a server, and run
/// programs as root on one that allows restores.
using Key = std::array<unsigned char, 32>;

/// Writes a new key to a new, owner-only file.
void generate_key(const Path& path);
/// Refuses a file that is not 64 hex digits, give or take white space and a byte order mark.
/// Nothing for an empty path.
std::optional<Key> key_in(const Path& path);

}  // namespace ckpt
