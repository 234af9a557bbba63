#pragma once

#include <cstdint>

namespace ckpt::tracker {

/// The RAM that the host and this process's cgroups have left, or 0 if the host does not tell. The
/// tracker cannot link to core/os, which finds this out for ckpt.
std::uint64_t spare_ram_bytes();

}  // namespace ckpt::tracker
