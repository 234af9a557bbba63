#include "core/engine/device/tracked_process.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "core/base/affinity.h"
#include "core/base/log.h"
#include "core/engine/device/preemption_repair.h"
#include "core/tracker/message.h"

namespace ckpt {
namespace {

using tracker::Command;
using tracker::Place;

constexpr std::chrono::seconds kImportersPatience(3);

}  // namespace

TrackedProcess::TrackedProcess(Pipeline& pipeline, const CudaProcess& process, TrackerLink link,
                               std::uint32_t stream, const cpu_set_t& cpus,
                               const std::atomic<bool>& give_up)
    : pipeline_(pipeline),
      process_(process),
      link_(std::move(link)),
      stream_(stream),
      cpus_(cpus),
      give_up_(give_up),
      holder_(Holder::find(process.holder)) {
  link_.place_on(cpus);
  link_.give_up_when(give_up);
  link_.wait_until_idle();
}

bool TrackedProcess::is_held() const {
  return status().place == Place::kHeld && holder_ && !holder_->is_empty();
}

bool TrackedProcess::is_external() const {
  const tracker::Status now = status();
  if (now.place != Place::kHeld) return now.place == Place::kInStore;
  return !is_held() && std::ranges::any_of(now.gpus, [](const tracker::GpuStatus& gpu) {
    return gpu.absent_bytes > 0;
  });
}

bool TrackedProcess::bears_company() const {
  const tracker::Status now = status();
  // A second context would end a kernel that cannot be interrupted.
  return now.welcome != tracker::Welcome::kNever && now.unrepairable_contexts == 0;
}

void TrackedProcess::prepare(const CheckpointPlan& plan, Duration patience) {
  if (status().has_ungated != 0)
    throw tracker_error(process_.id.pid, "cannot block all of the job's calls");
  if (plan.late_store != nullptr) {
    holder_ = std::make_unique<Holder>(process_.id);
    process_.holder = holder_->process();
  }
  load_kernels(patience);
  // CRIU would dump it.
  if (plan.store != nullptr) link_.call({Command::kFreeRam});
}

std::size_t TrackedProcess::estimate_new_chunks(const CheckpointPlan& plan, Duration patience) {
  const std::size_t all = status().tracked_bytes() / kChunkBytesMax;
  const tracker::Request await{.command = Command::kAwaitWork,
                               .milliseconds = static_cast<std::uint32_t>(patience.count())};
  if (!has_kernels_ || link_.call(await, {}, tracker::kTimedOut).reply.code != 0) return all;
  const Traced step(trace_, Stage::kGpu, "count the new chunks");
  std::size_t found = all;
  log::if_fails(log::detail, [&] { found = count_new_chunks(link_, *plan.late_store); });
  link_.end_session(true);
  // The job goes on writing until the pause.
  return std::min(all, found + all / 16 + gpu::kBatchChunksMax);
}

void TrackedProcess::host(const std::shared_ptr<Visit>& visit) {
  visit_ = visit;
  link_.begin_visit();
}

void TrackedProcess::prepare_side_drain(std::size_t slots) {
  const Traced step(trace_, Stage::kGpu, "pin RAM");
  log::if_fails(log::note, [&] {
    side_ = std::make_unique<SideDrain>(transfer(), cpus_, slots, visit_.lock());
  });
}

bool TrackedProcess::load_kernels(Duration patience) {
  if (has_kernels_) return true;
  const Traced step(trace_, Stage::kGpu, "load the kernels");
  const tracker::Request request{.command = Command::kPrepare,
                                 .milliseconds = static_cast<std::uint32_t>(patience.count())};
  return has_kernels_ = link_.call(request, {}, tracker::kTimedOut).reply.code == 0;
}

void TrackedProcess::store_ahead(const CheckpointPlan& plan,
                                 const std::function<bool()>& is_enough) {
  if (!has_kernels_) return;
  const Traced step(trace_, Stage::kGpu, "encode beside the job");
  const std::vector<SampledChunk> seen =
      drain_samples(transfer(), table_, *plan.store, plan.compress, is_enough);
  link_.end_session(true);
  if (seen.empty()) return;
  steady_ = seen;
  if (!sampled_.empty())
    std::erase_if(steady_, [this](const SampledChunk& chunk) { return !sampled_.contains(chunk); });
  sampled_ = {seen.begin(), seen.end()};
}

void TrackedProcess::list_steady_chunks(const ChunkStore& store, StreamInfo& stream,
                                        std::vector<Extent>& extents) const {
  const tracker::Status now = status();
  for (const SampledChunk& chunk : steady_) {
    const std::optional<RecordLocation> record = store.location_of(chunk.content);
    if (!record) continue;
    const std::string gpu = uuid_text(now.gpus[chunk.gpu].uuid);
    if (stream.gpus.empty() || stream.gpus.back().uuid != gpu) stream.gpus.push_back({gpu});
    extents.push_back({.stream = stream_,
                       .length = kChunkBytesMax,
                       .offset = stream.bytes,
                       .sequence = stream.bytes / kChunkBytesMax,
                       .record = *record});
    stream.bytes += kChunkBytesMax;
    stream.gpus.back().bytes += kChunkBytesMax;
  }
}

bool TrackedProcess::settle(bool step) {
  has_launch_limit_ = true;
  return link_.call({.command = Command::kSettle, .count = step ? 1U : 0U}).reply.is_settled != 0;
}

bool TrackedProcess::pause(Duration patience) {
  const Traced step(trace_, Stage::kGpu, "block the job's calls");
  const tracker::Request request{.command = Command::kPause,
                                 .milliseconds = static_cast<std::uint32_t>(patience.count())};
  return link_.call(request, {}, tracker::kTimedOut).reply.code == 0;
}

std::uint64_t TrackedProcess::count_blank_bytes() {
  const ChunkTable table = link_.call_for_table(Command::kSurvey);
  const auto is_blank = [&](std::uint32_t chunk) { return !table.is_original(chunk); };
  return static_cast<std::uint64_t>(std::ranges::count_if(table.all(), is_blank)) * kChunkBytesMax;
}

void TrackedProcess::detach() {
  const Traced step(trace_, Stage::kGpu, "let go of shared memory");
  link_.call({Command::kDetach});
}

void TrackedProcess::evict(const CheckpointPlan& plan, unsigned threads, unsigned sharers,
                           bool is_alone) {
  std::optional<Traced> step(std::in_place, trace_, Stage::kGpu, "hash on the GPU");
  table_ = link_.call_for_table(Command::kSurvey);
  if (plan.store != nullptr) stream_bytes_ = table_.chunks.size() * kChunkBytesMax;
  // The trackers that cannot take blocks are those that have no welcome either.
  if (plan.store != nullptr && status().welcome != tracker::Welcome::kNever)
    stream_parts_ = table_.parts(status());
  if (side_ && !side_->claim()) side_.reset();
  if (plan.late_store != nullptr && !table_.chunks.empty()) {
    hold_ = plan_to_hold(plan, sharers, is_alone);
    if (!hold_) log::detail("the job's memory cannot stay on the GPU, so it is read back");
  }
  if (!hold_) side_.reset();

  step.emplace(trace_, Stage::kGpu, "encode on the GPU");
  tracker::Request release{.command = Command::kRelease, .rehash = 1};
  plan.snapshot_id.copy(release.snapshot_id.data(), release.snapshot_id.size());
  if (plan.store == nullptr) {
    link_.call({.command = Command::kSaveToRam,
                .keep_ram = plan.keep_buffer ? 1U : 0U,
                .threads = threads,
                .cpus = cpus_});
    release.place = Place::kInRam;
  } else if (hold_) {
    if (side_) {
      side_->begin(hold_->early_chunks, *plan.late_store, plan.compress);
    } else {
      drain_chunks(transfer(), hold_->early_chunks, *plan.store, plan.compress);
    }
    step.emplace(trace_, Stage::kGpu, "export");
    give_to_holder();
    release.place = Place::kHeld;
  } else {
    drain_chunks(transfer(), table_.all(), *plan.store, plan.compress);
    release.place = Place::kInStore;
  }
  step.emplace(trace_, Stage::kGpu, "free the GPU's memory");
  link_.call(release);
  link_.end_session(true);
}

std::optional<HoldPlan> TrackedProcess::plan_to_hold(const CheckpointPlan& plan, unsigned sharers,
                                                     bool is_alone) {
  const auto is_beside = [this](const tracker::AllocationInfo& allocation) {
    return side_->context().is_on(allocation.gpu);
  };
  if (side_ && !std::ranges::all_of(table_.allocations, is_beside)) side_.reset();
  auto gpus = status().gpus;
  for (std::size_t i = 0; i < gpus.size(); ++i) {
    // What the job has freed for the snapshot, it will want again at once.
    if (side_) gpus[i].free_bytes = std::min(gpus[i].free_bytes, side_->context().free_bytes(i));
    gpus[i].free_bytes /= sharers;
  }
  const auto is_new = [&](std::uint32_t chunk) {
    return !plan.late_store->has_checked(table_.hash_of(chunk));
  };
  return plan_hold(table_, gpus, !is_alone, is_new, side_ ? side_->capacity() : 0);
}

void TrackedProcess::give_to_holder() {
  for (const auto [first, count] : hold_->batches) {
    TrackerLink::Answer answer =
        link_.call({.command = Command::kExport, .first = first, .count = count});
    if (answer.descriptors.size() != count) throw os_error("take the job's GPU memory", EMFILE);
    Holder::Batch batch{first, count, std::move(answer.descriptors)};
    holder_->push(batch);
    if (side_) side_->add(std::move(batch));
  }
  if (!is_viable(process_.holder)) {
    throw Error(Outcome::kUndone, "the process that was to hold the job's GPU memory has ended",
                "See dmesg for an out-of-memory kill, and run the command again.",
                ErrorId::kHolderDied);
  }
}

void TrackedProcess::take_back_from_holder() {
  const Traced step(trace_, Stage::kGpu, "take back the GPU's memory");
  while (const std::optional<Holder::Batch> batch = holder_->front()) {
    tracker::Request request{.command = Command::kTakeBack, .first = batch->first};
    std::vector<int> numbers;
    for (const UniqueFd& fd : batch->descriptors) {
      if (hold_ && hold_->is_shadowed.at(request.first + request.count))
        request.shadows |= std::uint64_t{1} << request.count;
      ++request.count;
      numbers.push_back(fd.get());
    }
    // Otherwise the old memory would stay, and the next batch might find no room.
    if (side_) side_->wait_until_done_with(batch->first + batch->count, give_up_);
    call_once_there_is_room(request, numbers);
    holder_->pop();
  }
}

// The driver takes a while to notice that a ckpt which had the memory has died, or has let go.
void TrackedProcess::call_once_there_is_room(const tracker::Request& request,
                                             std::span<const int> descriptors) {
  const Clock::time_point deadline = Clock::now() + kImportersPatience;
  while (link_.call(request, descriptors, Clock::now() < deadline ? tracker::kOutOfMemory : 0)
             .reply.code != 0) {
    std::this_thread::sleep_for(kPollInterval);
  }
}

void TrackedProcess::take_blocks(FilledBlocks blocks, const GpuMap& map) {
  if (blocks.empty()) return;
  const Traced step(trace_, Stage::kGpu, "take the filled blocks");
  log::if_fails(log::detail, [&] {
    if (!is_external()) return;
    table_ = link_.call_for_table(Command::kDescribe);
    ckpt::take_blocks(transfer(), map, std::move(blocks), taken_);
  });
  log::detail(fmt::format("process {} took {} that was filled early", process_.id.pid,
                          format_size(taken_.size() * kChunkBytesMax)));
}

void TrackedProcess::expect_chunks() {
  ring_ = std::async(std::launch::async, [chunks = status().chunk_count, cpus = cpus_] {
    keep_on(::pthread_self(), cpus);
    return std::make_unique<SlotRing>(chunks);
  });
}

std::optional<Blocker> TrackedProcess::restore_preemption(bool has_company) {
  const Traced step(trace_, Stage::kGpu, "restore preemption");
  return repair_preemption(link_, process_.id.pid, has_company);
}

void TrackedProcess::bring_back(const StoredChunks* chunks, unsigned threads) {
  const Place place = status().place;
  if (place == Place::kOnGpu) {
    // The ckpt that exported these died before it took them from the job.
    while (holder_ && !holder_->is_empty()) holder_->pop();
    return;
  }
  const bool is_in_store = is_external();
  if (is_in_store && chunks == nullptr) throw std::logic_error("a stream was not prefetched");
  if (is_held()) {
    take_back_from_holder();
  } else if (is_in_store) {
    const Traced step(trace_, Stage::kGpu, "map the GPU's memory");
    call_once_there_is_room({Command::kRecreate});
  }

  const Traced step(trace_, Stage::kGpu, "decode and check on the GPU");
  if (is_in_store) {
    if (!ring_.valid()) expect_chunks();
    table_ = link_.call_for_table(Command::kDescribe);
    return fill_chunks(transfer(), *chunks, *ring_.get(), std::exchange(taken_, {}));
  }
  if (place == Place::kInRam)
    link_.call({.command = Command::kLoadFromRam, .threads = threads, .cpus = cpus_});
  link_.call({Command::kVerify});
}

TrackerLink::Answer TrackedProcess::call_in_turn(const tracker::Request& request,
                                                 std::span<const int> descriptors) {
  const std::lock_guard lock(turn_);
  return link_.call(request, descriptors);
}

void TrackedProcess::attach(std::span<TrackedProcess* const> all) {
  const Traced step(trace_, Stage::kGpu, "map shared memory");
  while (status().detached_loans > 0) {
    const tracker::Reply wanted = call_in_turn({Command::kNextLoans}).reply;
    const auto lender = std::ranges::find_if(
        all, [&](const TrackedProcess* other) { return other->status().id == wanted.lender; });
    std::vector<UniqueFd> memory;
    if (lender != all.end()) {
      memory =
          (*lender)
              ->call_in_turn(
                  {.command = Command::kLend, .count = wanted.loan_count, .loans = wanted.loans})
              .descriptors;
      if (memory.size() != wanted.loan_count) throw os_error("pass on shared GPU memory", EMFILE);
    }
    call_in_turn({.command = Command::kAttach, .count = static_cast<std::uint32_t>(memory.size())},
                 tracker::numbers_of(memory));
  }
}

void TrackedProcess::resume() {
  const tracker::Status now = status();
  if (now.place != Place::kOnGpu || now.detached_loans > 0) return;
  if (const std::shared_ptr<Visit> lasting = visit_.lock()) link_.begin_visit();
  if (std::exchange(has_launch_limit_, false) || now.is_paused != 0) link_.call({Command::kResume});
}

void TrackedProcess::drain_late(const CheckpointPlan& plan) {
  const Traced step(trace_, Stage::kGpu, "encode behind the job");
  const std::shared_future<void> left = side_ ? side_->leave_gpus() : std::shared_future<void>();
  if (hold_) drain_chunks(transfer(), hold_->late_chunks, *plan.late_store, plan.compress);
  hold_.reset();
  if (left.valid()) left.wait();
}

void TrackedProcess::finish_late(const Tick& tick) {
  if (side_) side_->finish(tick);
  side_.reset();
}

// Freeing RAM takes a while, and is no reason to wait.
void TrackedProcess::leave() { link_.end_session(status().ram_bytes == 0); }

}  // namespace ckpt
