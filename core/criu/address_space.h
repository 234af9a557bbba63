#pragma once

#include "core/criu/image.h"
#include "core/criu/pages.h"

// The memory of a job's processes, as CRIU's images describe it. These functions throw a
// protozero::exception, and their results point into the images.
namespace ckpt::criu_image {

/// A mapping.
struct Area : AddressRange {
  Message entry;
  std::uint64_t offset = 0;
  std::uint64_t file = 0;  ///< Or the ID of its shared memory.
  std::uint64_t protection = 0;
  std::uint64_t flags = 0;
  std::uint64_t status = 0;
  std::uint64_t advice = 0;  ///< A bit for each MADV_ number.

  /// Private memory, of a file or not, for which mmap and its pages are all that it takes.
  bool is_plain() const;
  bool is_plain_anonymous() const { return is_plain() && (status & kAnonymousPrivate) != 0; }
  /// Whether ckpt can write its pages.
  bool can_be_filled() const;
  /// Whether CRIU lets it have the pages of the parent's area `other`, if their bounds are equal.
  bool can_inherit(const Area& other) const;
};

/// Pages that follow each other, in memory and in their pages file.
struct Pages : AddressRange {
  std::uint64_t offset = 0;
};

struct Pagemap {
  Pagemap() = default;
  explicit Pagemap(Bytes image);

  /// The same image, with the addresses of `runs` in place of its own.
  std::vector<std::byte> image_with(const std::vector<PageRun>& runs) const;

  Bytes head;
  std::uint64_t file = 0;
  std::vector<Pages> entries;  ///< Ascending. For shared memory their addresses are offsets.
};

struct AddressSpace {
  pid_t pid = 0;
  Message entry;
  /// Null unless it runs the same program, since CRIU passes no pages on otherwise.
  const AddressSpace* parent = nullptr;
  bool is_forked = false;       ///< From that parent, with no exec in either since.
  std::vector<Area> areas;      ///< Ascending.
  std::vector<Message> guards;  ///< Parts of those, which CRIU lists last.
  Pagemap pagemap;
  std::vector<std::uint64_t> rseq_areas;
};

/// Of the living processes, parents before their children.
std::vector<AddressSpace> read_address_spaces(const CriuFiles& files);

/// The first of the ascending `ranges` that ends after `address`.
template <typename Range>
auto first_after(const std::vector<Range>& ranges, std::uint64_t address) {
  return std::ranges::partition_point(ranges, [&](const Range& one) { return one.end <= address; });
}

/// The one that holds `address`, or null.
template <typename Range>
const Range* range_at(const std::vector<Range>& ranges, std::uint64_t address) {
  const auto found = first_after(ranges, address);
  return found != ranges.end() && found->begin <= address ? &*found : nullptr;
}

/// Those that have any part of `wanted`.
template <typename Range>
std::span<const Range> overlapping(const std::vector<Range>& ranges, const AddressRange& wanted) {
  const auto first = first_after(ranges, wanted.begin);
  return {first, std::partition_point(first, ranges.end(),
                                      [&](const Range& one) { return one.begin < wanted.end; })};
}

/// Adds `range`, which lies after all of `ranges`, and joins it to the last if they touch.
void extend(std::vector<AddressRange>& ranges, AddressRange range);

}  // namespace ckpt::criu_image
