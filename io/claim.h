#pragma once

#include "core/store/claim.h"

namespace ckpt {

/// Nothing if `file` is missing, another user's, or not understood.
std::optional<Claim> read_claim(const Path& file);
/// `file` appears whole or not at all: a partial claim would never lapse. It is drafted in
/// `staging`.
void write_claim(const Claim& claim, const Path& file, const Path& staging);

/// The directory that `staging` was made for, if its claim has lapsed.
std::optional<Path> abandoned_directory(const Path& staging);
/// Removes `staging` if its command died before claiming it or after emptying it, long ago.
void remove_if_void(const Path& staging);

std::string claim_file_name(const std::string& id);
bool is_claim_file_name(const std::string& name);

}  // namespace ckpt
