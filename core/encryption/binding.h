#pragma once

#include <string>

// An encrypted snapshot knows the address that it was written to, so that it cannot be passed off
// as another. Hosts reach one place by different paths, so only a part of the address counts.
namespace ckpt {

/// The name under which a container's snapshot is written for an engine, which then moves its files
/// wherever it likes.
inline constexpr const char* kEngineDraftName = "ckpt-snapshot";

/// What a snapshot that is written to `address` is bound to; empty if it may go anywhere.
std::string binding_for(const std::string& address);

/// Whether one with that binding may be read from `address`.
bool may_be_at(const std::string& binding, const std::string& address);

}  // namespace ckpt
