#include "core/engine/device/side/side_fill.h"

#include <set>

namespace ckpt {
namespace {

// A context takes about as long to make and to end as this share of a card takes to fill.
constexpr std::uint64_t kCardPerLeastFill = 32;
// Of all the rings together, unless that leaves one too few to keep its lanes busy.
constexpr std::size_t kFillSlotsMax = 96;
constexpr std::size_t kFillSlotsPerGpuMin = 16;

using ContentOfStream = std::pair<std::uint32_t, Hash>;

// What one GPU is to get.
struct FillShare {
  std::uint64_t tracked_bytes = 0;
  std::vector<Extent> chunks;  // each record once for each stream, since its tracker copies repeats
  std::set<ContentOfStream> contents;
};

std::map<std::string, FillShare> shares_of(const FillPlan& plan) {
  std::map<std::string, FillShare> shares;
  for (std::uint32_t stream = 0; stream < plan.streams.size(); ++stream) {
    if (plan.streams[stream].kind != StreamKind::kDeviceMemory) continue;
    std::span<const Extent> rest = extents_of_stream(plan.chunks.extents, stream);
    for (const GpuUse& part : moved(plan.streams[stream].gpus, plan.map)) {
      const auto own = rest.first(std::min<std::size_t>(part.bytes / kChunkBytesMax, rest.size()));
      rest = rest.subspan(own.size());
      FillShare& share = shares[part.uuid];
      share.tracked_bytes += own.size() * kChunkBytesMax;
      std::set<RecordLocation> seen;
      for (const Extent& extent : own) {
        if (extent.is_zero() || extent.length != kChunkBytesMax) continue;
        if (seen.insert(extent.record).second) share.chunks.push_back(extent);
        share.contents.emplace(stream, extent.hash);
      }
    }
  }
  return shares;
}

// Frees the blocks that have nothing of use, and takes from the shares what the others have.
void deduct(FilledBlocks& blocks, std::map<std::string, FillShare>& shares) {
  std::map<std::string, std::set<ContentOfStream>> filled;
  std::erase_if(blocks, [&](const FilledBlock& block) {
    bool is_of_use = false;
    for (const Hash& content : block.contents) {
      if (!shares[block.gpu].contents.contains({block.stream, content})) continue;
      filled[block.gpu].emplace(block.stream, content);
      is_of_use = true;
    }
    return !is_of_use;
  });
  for (const auto& entry : filled) {
    std::erase_if(shares[entry.first].chunks, [&](const Extent& extent) {
      return entry.second.contains({extent.stream, extent.hash});
    });
  }
}

std::vector<GpuUse> those_on(const std::string& gpu, std::vector<GpuUse> uses) {
  std::erase_if(uses, [&](const GpuUse& use) { return use.uuid != gpu; });
  return uses;
}

}  // namespace

SideFill::SideFill(GpuHost& host, Pipeline& pipeline, FillPlan plan)
    : trace_(pipeline.monitor().trace()),
      is_source_immediate_(plan.chunks.records->is_immediate()),
      earlier_(std::move(plan.earlier)) {
  std::map<std::string, FillShare> shares = shares_of(plan);
  deduct(earlier_, shares);
  for (auto& [uuid, share] : shares) {
    tracked_bytes_[uuid] = share.tracked_bytes;
    const Gpu* gpu = plan.inventory.find(uuid);
    const std::vector<GpuUse> needs = those_on(uuid, plan.needs);
    // Blocks count towards the job's room, and must leave the driver its part of that.
    if (sum_of(needs, &GpuUse::bytes) <= share.tracked_bytes) {
      std::erase_if(earlier_, [&, &own = uuid](const FilledBlock& one) { return one.gpu == own; });
      continue;
    }
    if (gpu == nullptr || !plan.may_make_contexts) continue;
    // All blocks together take no more than the job will, however much of them is out of date.
    const std::uint64_t earlier_bytes =
        std::min(share.tracked_bytes, sum_of(those_on(uuid, room_of(earlier_)), &GpuUse::bytes));
    share.chunks.resize(std::min<std::size_t>(
        share.chunks.size(), (share.tracked_bytes - earlier_bytes) / kChunkBytesMax));
    if (share.chunks.size() * kChunkBytesMax <= gpu->info.total_bytes / kCardPerLeastFill) continue;
    fills_.emplace_back(
        host, pipeline, *plan.chunks.records,
        GpuFill::Order{*gpu, std::move(share.chunks), needs, earlier_bytes,
                       std::max(kFillSlotsMax / shares.size(), kFillSlotsPerGpuMin)});
  }
}

void SideFill::wait_for(GpuFill::Step step, const Tick& tick) const {
  if (fills_.empty()) return;
  const Traced waiting(trace_, Stage::kGpu, "wait for the early fill");
  for (const GpuFill& fill : fills_) {
    for (WaitNotice notice("ckpt's own work on the GPU"); !fill.has_reached(step); notice.tick()) {
      if (tick) tick();
    }
  }
}

// Copies to the GPU at the link's rate double the time of the driver's step.
void SideFill::before_driver(const Tick& tick) {
  for (GpuFill& fill : fills_) is_source_immediate_ ? fill.stop() : fill.take_no_more_room();
  wait_for(is_source_immediate_ ? GpuFill::Step::kFilled : GpuFill::Step::kHasRoom, tick);
}

std::vector<GpuUse> SideFill::room() const {
  std::vector<GpuUse> all = room_of(earlier_);
  for (const GpuFill& fill : fills_) all.push_back(fill.room());
  return transformed(tracked_bytes_, [&](const auto& entry) {
    const auto& [gpu, most] = entry;
    return GpuUse{gpu, std::min(most, sum_of(those_on(gpu, all), &GpuUse::bytes))};
  });
}

void SideFill::give_up(const Tick& tick) {
  take_blocks(tick).clear();
  wait_until_gone(tick);
}

FilledBlocks SideFill::take_blocks(const Tick& tick) {
  for (GpuFill& fill : fills_) fill.stop();
  finish(tick);
  FilledBlocks blocks = std::exchange(earlier_, {});
  for (GpuFill& fill : fills_) blocks.splice(blocks.end(), fill.take_blocks());
  return blocks;
}

}  // namespace ckpt
