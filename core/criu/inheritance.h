#pragma once

#include "core/criu/address_space.h"

// CRIU fills a process before it forks that one's children, and a child keeps each of those pages
// that equals its own. So a parent can hold pages for its children to share even where it has other
// pages or none, as long as it is put right afterwards.
namespace ckpt::criu_image {

/// Where one process gets its private pages from. All lists ascend by address.
struct PageSupply {
  PagesPlan pages;
  std::vector<AddressRange> inherited;  ///< Where it may keep its parent's pages.
  std::vector<AddressRange> unwanted;  ///< Where, in its areas, it has pages only for its children.
  std::uint64_t new_bytes = 0;         ///< Of the pages that it is not known to inherit.
};

/// One for each of `spaces`, such that the job needs as few pages as it can.
std::vector<PageSupply> supply_pages(const std::vector<AddressSpace>& spaces,
                                     const PiecesOfFile& pieces_of);

/// Adds `run`, and joins it to the last if it goes on where that ends.
void extend(std::vector<PageRun>& runs, const PageRun& run);

}  // namespace ckpt::criu_image
