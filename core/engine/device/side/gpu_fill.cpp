#include "core/engine/device/side/gpu_fill.h"

#include <fmt/core.h>

#include <numeric>

#include "core/base/affinity.h"
#include "core/base/log.h"
#include "core/base/ranges.h"
#include "core/base/scope_exit.h"
#include "core/engine/device/chunk_reader.h"
#include "core/engine/device/side/decode_lane.h"
#include "core/os/host.h"

namespace ckpt {
namespace {

// One batch crosses the link while the last is decoded, and a third covers a late wake-up.
constexpr std::size_t kDecodeLanes = 3;
// While the job takes a block, the card has that much twice.
constexpr std::uint64_t kCardPerBlock = 256;

std::size_t chunks_per_block(const Gpu& gpu) {
  return std::clamp<std::size_t>(gpu.info.total_bytes / kCardPerBlock / kChunkBytesMax, 1,
                                 tracker::kBlockChunksMax);
}

}  // namespace

// All that a fill has in its context.
class GpuFill::Work {
 public:
  Work(GpuFill& fill, SideContext& context) : fill_(fill), context_(context) {
    for (std::size_t i = 0; i < kDecodeLanes; ++i) lanes_.emplace_back(context, 0);
  }

  // Each block is of one stream, and has its chunks in their order.
  void make_blocks() {
    const Traced step(fill_.pipeline_.monitor().trace(), Stage::kGpu, "make blocks to fill");
    for (std::span rest(fill_.order_.chunks); !rest.empty() && !fill_.is_stopped_;) {
      std::size_t count = std::min(chunks_per_block(fill_.order_.gpu), rest.size());
      while (rest[count - 1].stream != rest[0].stream) --count;
      int fd = -1;
      tracker::ImportedMemory& mapped = mappings_.emplace_back();
      must_succeed(mapped.create(&fd, count * kChunkBytesMax, context_.own_number_of(0)));
      const std::lock_guard lock(fill_.mutex_);
      FilledBlock& block = fill_.blocks_.emplace_back(FilledBlock{
          rest[0].stream, fill_.order_.gpu.info.uuid, std::vector<Hash>(count), UniqueFd(fd)});
      for (std::size_t i = 0; i < count; ++i)
        places_.push_back({mapped.address() + i * kChunkBytesMax, &block.contents[i]});
      rest = rest.subspan(count);
    }
  }

  void decode(SlotRing& ring) {
    if (fill_.is_stopped_) return;
    ring.pin(pinned_, context_.gpus()[0]);
    const Clock::time_point start = Clock::now();
    std::vector<std::uint32_t> all(places_.size());
    std::iota(all.begin(), all.end(), 0);
    ChunkReader reader(fill_.pipeline_, fill_.source_, fill_.order_.chunks, std::move(all), ring);
    std::uint64_t bytes = 0;
    for (bool is_busy = false; is_busy || !reader.is_done();
         is_busy = std::ranges::any_of(lanes_, &DecodeLane::is_busy)) {
      if (fill_.is_stopped_) reader.stop();
      lanes_.splice(lanes_.end(), lanes_, lanes_.begin());
      for (const tracker::Item& item : lanes_.back().wait()) {
        *places_[item.chunk].content = reader.hash_of(item);
        ring.give_back(item.slot);
        bytes += kChunkBytesMax;
      }
      const bool may_wait = !is_busy && !reader.is_done();
      const auto items =
          reader.next(DecodeLane::kChunksMax, may_wait ? kPollInterval : Duration(0));
      const auto address_of = [&](const tracker::Item& one) { return places_[one.chunk].address; };
      lanes_.back().decode(items, pinned_.bytes(), transformed(items, address_of));
    }
    Trace& trace = fill_.pipeline_.monitor().trace();
    trace.span(Stage::kGpu, "decode before the job", start);
    log::detail(fmt::format("filled {} of {} on {} early", format_size(bytes),
                            format_size(fill_.order_.chunks.size() * kChunkBytesMax),
                            fill_.order_.gpu.info.uuid));
  }

  // From then on, closing a block's descriptor frees it.
  void let_go_of_blocks() {
    const Traced step(fill_.pipeline_.monitor().trace(), Stage::kGpu, "unmap the blocks");
    mappings_.clear();
  }

 private:
  struct Place {
    tracker::Address address;
    Hash* content;
  };

  GpuFill& fill_;
  SideContext& context_;
  std::vector<Place> places_;  // by chunk of the order
  std::list<tracker::ImportedMemory> mappings_;
  tracker::PinnedMemory pinned_;
  std::list<DecodeLane> lanes_;  // the one to use next first; they wait before the memory goes
};

GpuFill::GpuFill(GpuHost& host, Pipeline& pipeline, RecordSource& source, Order order)
    : host_(host), pipeline_(pipeline), source_(source), order_(std::move(order)) {
  thread_ = std::async(std::launch::async, [this] {
    const ScopeExit note_end([this] { reach(Step::kGone); });
    try {
      run();
    } catch (const std::exception& error) {
      const bool is_too_late = current_error().id() == ErrorId::kInterrupted;
      log::detail(fmt::format("{} is not filled early: {}", order_.gpu.info.uuid,
                              is_too_late ? "the job was there first" : error.what()));
      const std::lock_guard lock(mutex_);
      blocks_.clear();
    }
  });
}

GpuFill::~GpuFill() {
  stop();
  thread_.wait();
}

void GpuFill::run() {
  Trace& trace = pipeline_.monitor().trace();
  keep_on(::pthread_self(), cpus_near_device(order_.gpu.bus_id).value_or(cpu_set_t()));
  auto ring = std::async(std::launch::async, [this] {
    return std::make_unique<SlotRing>(order_.chunks.size(), order_.slots_max);
  });
  // The driver could not restore the job beside a context of ours.
  if (!allows_many_contexts(order_.gpu.info.uuid))
    throw Error(Outcome::kRefused, "it allows only one context", "Change its compute mode.");

  // A command that has found room counts on it until the driver has restored its job. So this takes
  // all of its memory at once, and under the same lock.
  const Cancellation unwanted = room_wanted_.token();
  std::vector<GpuUse> needs = order_.needs;
  needs.push_back({order_.gpu.info.uuid,
                   room_for_side_context(order_.gpu.info.total_bytes, order_.needs.size())});
  const auto earlier = [&] {
    return std::vector<GpuUse>{{needs.back().uuid, order_.earlier_bytes}};
  };
  std::vector<HostLock> room = reserve_gpu_room(host_, needs, {{}, unwanted}, {earlier});
  unwanted.throw_if_requested();
  std::optional<Traced> step(std::in_place, trace, Stage::kGpu, "make a context");
  SideContext context(order_.gpu.info.uuid);
  Work work(*this, context);
  step.reset();
  work.make_blocks();
  room.clear();
  reach(Step::kHasRoom);

  const std::unique_ptr<SlotRing> slots = ring.get();
  work.decode(*slots);
  work.let_go_of_blocks();
  keep_only_filled_blocks();
  reach(Step::kFilled);
  step.emplace(trace, Stage::kGpu, "leave the GPU");
}

void GpuFill::keep_only_filled_blocks() {
  const std::lock_guard lock(mutex_);
  std::erase_if(blocks_, [](const FilledBlock& block) {
    return std::ranges::count(block.contents, Hash()) == std::ssize(block.contents);
  });
}

void GpuFill::reach(Step step) {
  const std::lock_guard lock(mutex_);
  reached_ = step;
  changed_.notify_all();
}

bool GpuFill::has_reached(Step step) const {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, kPollInterval, [&] { return reached_ >= step; });
}

void GpuFill::stop() {
  take_no_more_room();
  is_stopped_ = true;
}

GpuUse GpuFill::room() const {
  const std::lock_guard lock(mutex_);
  return {order_.gpu.info.uuid, sum_of(blocks_, &FilledBlock::bytes)};
}

FilledBlocks GpuFill::take_blocks() {
  const std::lock_guard lock(mutex_);
  return std::exchange(blocks_, {});
}

}  // namespace ckpt
