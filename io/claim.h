#pragma once

#include "core/store/claim.h"

namespace ckpt {

/// Nothing if `file` is missing, another user's, or not understood.
std::optional<Claim> read_claim(const Path& file);
void write_claim(const Claim& claim, const Path& file);

std::string claim_file_name(const std::string& id);
bool is_claim_file_name(const std::string& name);

}  // namespace ckpt
