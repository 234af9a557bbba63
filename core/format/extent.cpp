#include "core/format/extent.h"

#include <algorithm>
#include <queue>
#include <tuple>

#include "core/base/ranges.h"

namespace ckpt {

Extent extent_of(const RecordHeader& header, RecordLocation location) {
  if (header.encoding == Encoding::kZero) location = {};
  return {header.stream, header.length, header.offset, header.sequence, header.hash, location};
}

RecordHeader header_of(const Extent& extent) {
  return {.stream = extent.stream,
          .length = extent.length,
          .offset = extent.offset,
          .sequence = extent.sequence,
          .hash = extent.hash};
}

void sort_extents(std::vector<Extent>& extents) {
  std::ranges::sort(extents, {},
                    [](const Extent& one) { return std::tie(one.stream, one.sequence); });
}

std::span<const Extent> extents_of_stream(std::span<const Extent> extents, std::uint32_t stream) {
  const auto [first, last] = std::ranges::equal_range(extents, stream, {}, &Extent::stream);
  return {first, last};
}

std::vector<Piece> resolve_pieces(std::span<const Extent> extents, std::uint64_t size,
                                  std::uint64_t from) {
  auto by_offset = transformed(extents, [](const Extent& extent) { return &extent; });
  std::ranges::sort(by_offset, {}, &Extent::offset);

  // Sweep upwards, with the extents that have begun in a heap whose top is the latest write.
  const auto earlier = [](const Extent* a, const Extent* b) { return a->sequence < b->sequence; };
  std::priority_queue<const Extent*, std::vector<const Extent*>, decltype(earlier)> begun(earlier);
  const auto end_of = [](const Extent* extent) { return extent->offset + extent->length; };

  std::vector<Piece> pieces;
  auto next = by_offset.begin();
  for (std::uint64_t position = from; position < size;) {
    for (; next != by_offset.end() && (*next)->offset <= position; ++next) begun.push(*next);
    while (!begun.empty() && end_of(begun.top()) <= position) begun.pop();

    std::uint64_t end = next != by_offset.end() ? std::min(size, (*next)->offset) : size;
    if (!begun.empty()) end = std::min(end, end_of(begun.top()));
    const Extent* winner = begun.empty() || begun.top()->is_zero() ? nullptr : begun.top();
    if (!pieces.empty() && pieces.back().extent == winner) {
      pieces.back().length += end - position;
    } else {
      pieces.push_back({position, end - position, winner});
    }
    position = end;
  }
  return pieces;
}

}  // namespace ckpt
