#pragma once

#include "core/tracker/driver.h"
#include "core/tracker/sharing/descriptor.h"

// Ordinary shared memory, which CRIU saves, and which the driver pins again after a restore.
namespace ckpt::tracker {

/// A memfd of zeros, or -1. ckpt knows it by a `name` that starts with "ckpt-shared-".
Descriptor make_shared_file(const char* name, std::uint64_t bytes);

/// Lets every GPU use the memory at the CPU's address, unless they can already. Needs a context.
Failure pin_in_place(Address address, std::uint64_t bytes);

}  // namespace ckpt::tracker
