#include "transport/s3/block_plan.h"

#include <algorithm>

#include "core/base/ranges.h"
#include "core/format/limits.h"

namespace ckpt::s3 {
namespace {

// A reader's first blocks are all asked for at once, and a connection is slow. They grow by this
// share of what lies before them, so that they arrive one after another, and the first soon.
constexpr std::uint64_t kGrowthDivisor = 16;
// Reading over a gap of this size takes less time than a request.
constexpr std::uint64_t kGapBytesMax = 512 * kKiB;

// Records share a block only within a lane: a reader, and whether they are urgent.
using Lane = std::pair<std::size_t, bool>;

struct Need {
  RecordLocation place;
  Lane lane;
  std::uint64_t bytes_before = 0;  // in its lane
  std::size_t turn = 0;
};

std::vector<Need> first_needs(std::span<const Extent> extents, const std::vector<Lane>& lanes) {
  std::map<RecordLocation, Need> first;
  std::map<Lane, std::uint64_t> bytes;
  for (const Extent& extent : extents) {
    const Lane lane = lanes.at(extent.stream);
    const Need need{extent.record, lane, bytes[lane], first.size()};
    if (!extent.is_zero() && first.emplace(extent.record, need).second)
      bytes[lane] += extent.record.bytes;
  }
  return transformed(first, [](const auto& entry) { return entry.second; });
}

}  // namespace

BlockPlan::BlockPlan(std::span<const Extent> extents, std::span<const StreamInfo> streams,
                     std::uint64_t block_bytes) {
  constexpr std::size_t kOfCriu = kOfFiles + 1;
  readers = kOfCriu + 1;
  std::vector<Lane> lanes;
  for (const StreamInfo& stream : streams) {
    using enum StreamKind;
    if (stream.kind == kCriuFile) {
      lanes.emplace_back(kOfCriu, stream.bytes <= kChunkBytesMax);
    } else {
      const bool is_file = stream.kind == kSavedFile || stream.kind == kSharedFile;
      lanes.emplace_back(is_file ? kOfFiles : readers++, false);
    }
  }
  std::vector<Need> needs = first_needs(extents, lanes);
  std::ranges::sort(needs, {}, [](const Need& need) {
    return std::tie(need.lane, need.place.pack, need.place.offset);
  });

  std::map<std::size_t, std::span<const Need>> by_turn;
  for (std::span<const Need> rest = needs; !rest.empty();) {
    const Need& first = rest[0];
    const std::uint64_t bytes_max =
        std::min(block_bytes, kRecordBytesMax + first.bytes_before / kGrowthDivisor);
    const auto last_to_fit = std::ranges::adjacent_find(rest, [&](const Need& a, const Need& b) {
      return b.lane != first.lane || b.place.pack != first.place.pack ||
             b.place.offset > a.place.offset + a.place.bytes + kGapBytesMax ||
             b.place.offset + b.place.bytes - first.place.offset > bytes_max;
    });
    const std::span<const Need> run(rest.begin(),
                                    last_to_fit == rest.end() ? rest.end() : last_to_fit + 1);
    by_turn.emplace(std::ranges::min(run, {}, &Need::turn).turn, run);
    rest = rest.subspan(run.size());
  }
  for (const auto& [turn, run] : by_turn) {
    const auto [reader, is_urgent] = run[0].lane;
    Block block{run[0].place.pack, run[0].place.offset, 0, run.size(), reader, is_urgent};
    for (const Need& need : run) {
      block.end = std::max(block.end, need.place.offset + need.place.bytes);
      block_of.emplace(need.place, blocks.size());
    }
    blocks.push_back(block);
  }
}

}  // namespace ckpt::s3
