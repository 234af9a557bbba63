#pragma once

#include "core/criu/inheritance.h"

// CRIU passes pages on only between areas with equal bounds. And with streamed images it first maps
// every private area writable, which the kernel refuses for one that is bigger than its RAM. So
// CRIU is told of other areas than the job had. The kernel joins their parts again.
namespace ckpt::criu_image {

struct AreaLayout {
  std::string entry;              ///< The process's new MmEntry.
  std::vector<MemoryCall> calls;  ///< That make it what it was, once its children exist.
};

/// One for each of `spaces`, whose pages come as `supplies` say.
std::vector<AreaLayout> lay_out_areas(const std::vector<AddressSpace>& spaces,
                                      const std::vector<PageSupply>& supplies);

}  // namespace ckpt::criu_image
