#include "core/tracker/session/commands.h"

#include <algorithm>

#include "core/base/scope_exit.h"
#include "core/tracker/parking/moves.h"
#include "core/tracker/session/ram_transfer.h"

namespace ckpt::tracker {

Commands::~Commands() {
  tracker_.gate.launch_limit().lift();
  queues_.reset();
  shadows_.clear();
  if (sampler_) ring_.reset();  // while the sampler keeps its context alive
  sampler_.reset();
  // Before the ring, whose unpinning waits for the job's kernels.
  for (auto& bytes : tracker_.shadow_bytes) bytes = 0;
  // A visit outlasts its session if ckpt has died, and the driver then takes a moment to end it.
  const std::atomic_ref has_visitor(tracker_.status.has_visitor);
  if (has_visitor != 0 && tracker_.status.is_paused == 0) ::sleep(1);
  has_visitor = 0;
  tracker_.status.welcome = Welcome::kYes;
  ring_.reset();
  for (int gpu = 0; gpu < static_cast<int>(kGpusMax); ++gpu) {
    if (!retained_[gpu]) continue;
    const std::lock_guard contexts(tracker_.contexts_mutex);
    driver().release_primary(gpu).ignore();
    tracker_.forget_if_ended(gpu);
  }
  if (tracker_.status.is_paused != 0) return;
  {
    const std::lock_guard lock(tracker_.mutex);
    tracker_.gpus.take_reserves();
  }
  survey_ = {};
  if (!tracker_.keeps_ram) free_ram();
}

void Commands::free_ram() {
  tracker_.ram.clear();
  tracker_.status.ram_bytes = 0;
}

// A command out of its order could overwrite or free the job's only state.
bool Commands::allows(const Exchange& exchange) const {
  const Request& request = exchange.request;
  const bool is_on_gpu = tracker_.status.place == Place::kOnGpu;
  const bool is_paused = tracker_.status.is_paused != 0;
  const bool has_range = request.count <= kDescriptorsMax &&
                         std::uint64_t{request.first} + request.count <= survey_.members.size();
  if (sampler_ && request.command != Command::kSample && request.command != Command::kOpenRing &&
      request.command != Command::kEncode) {
    return false;
  }
  switch (request.command) {
    case Command::kHello:
    case Command::kCallTenant:
    case Command::kDescribe:
      return true;
    case Command::kSample:
      return !is_paused && shadows_.empty();
    case Command::kPrepare:
    case Command::kPause:
    case Command::kFreeRam:
      return is_on_gpu;
    case Command::kResume:
      return is_on_gpu && tracker_.status.detached_loans == 0;
    case Command::kSettle:
    case Command::kAwaitWork:
      return !is_paused;
    case Command::kRestorePreemption:
      return is_paused;
    case Command::kNextLoans:
    case Command::kAttach:
      return is_paused && tracker_.status.detached_loans > 0;
    case Command::kLend:
      return is_on_gpu && request.count <= kDescriptorsMax;
    case Command::kDetach:
    case Command::kSurvey:
    case Command::kSaveToRam:
    case Command::kRelease:
      return is_paused && is_on_gpu;
    case Command::kExport:
      return is_paused && is_on_gpu && has_range;
    case Command::kOpenRing:
      return exchange.received.size() == 1 && !survey_.chunks.empty();
    case Command::kEncode:
      return ring_ && is_on_gpu;
    case Command::kDecode:
      return ring_ && tracker_.status.place == Place::kInStore;
    case Command::kTakeBack:
      return tracker_.status.place == Place::kHeld && has_range &&
             exchange.received.size() == request.count;
    case Command::kTakeChunks:
      return !is_on_gpu && tracker_.status.place != Place::kInRam &&
             request.count <= kBlockChunksMax && exchange.received.size() == 1;
    case Command::kLoadFromRam:
      return tracker_.status.place == Place::kInRam;
    case Command::kRecreate:
    case Command::kVerify:
      return !is_on_gpu;
  }
  return false;
}

Failure Commands::carry_out(Exchange& exchange) {
  if (!allows(exchange)) return {kBadRequest, "the order of commands"};
  const Request& request = exchange.request;
  switch (request.command) {
    case Command::kHello:
      keep_on(::pthread_self(), request.cpus);
      break;
    case Command::kCallTenant:
      return tracker_.tenant.take_commander(exchange.to_send.emplace_back(-1));
    case Command::kPrepare:
      return prepare_kernels(tracker_, std::chrono::milliseconds(request.milliseconds));
    case Command::kPause:
      return pause(request);
    case Command::kResume:
      if (tracker_.status.is_paused != 0) tracker_.allocations.close_windows();
      work_.forget();
      tracker_.preemption.accept_failure();
      tracker_.status.is_paused = 0;
      tracker_.gate.open();
      break;
    case Command::kSurvey:
      return take_survey(exchange.reply);
    case Command::kSample:
      if (!sampler_) sampler_.emplace(tracker_);
      CKPT_TRY(sampler_->take(request.first, *queues_, survey_));
      return describe(exchange.reply);
    case Command::kAwaitWork: {
      const std::lock_guard contexts(tracker_.contexts_mutex);
      if (wait_for_progress(tracker_, std::chrono::milliseconds(request.milliseconds))) break;
      return {kTimedOut, "the job's work"};
    }
    case Command::kDescribe:
      return describe(exchange.reply);
    case Command::kOpenRing:
      return ring_.emplace().open(tracker_.gpus[survey_.gpu_of(0)], request.count * kSlotBytes,
                                  exchange.received[0].get());
    case Command::kEncode:
    case Command::kDecode:
      return code(request, exchange.reply);
    case Command::kSaveToRam: {
      tracker_.keeps_ram = request.keep_ram != 0;
      const Failure failure = save_to_ram(tracker_, request);
      tracker_.status.ram_bytes = tracker_.ram.bytes_in_use();
      return failure;
    }
    case Command::kExport:
      return export_memory(exchange);
    case Command::kRelease:
      return release(request, exchange.reply);
    case Command::kTakeBack:
      return take_back(exchange);
    case Command::kTakeChunks:
      return take_chunks(exchange);
    case Command::kRecreate:
      return recreate();
    case Command::kLoadFromRam:
      return load_from_ram(tracker_, request);
    case Command::kVerify:
      return verify(exchange.reply);
    case Command::kFreeRam:
      free_ram();
      break;
    case Command::kSettle:
      tracker_.gate.launch_limit().impose();
      if (request.count > 0) tracker_.gate.launch_limit().allow_one();
      exchange.reply.is_settled = work_.has_settled() ? 1 : 0;
      break;
    case Command::kDetach:
      return detach();
    case Command::kNextLoans:
      list_next_loans(exchange.reply);
      break;
    case Command::kLend:
      return lend(exchange);
    case Command::kAttach:
      return attach(exchange);
    case Command::kRestorePreemption:
      if (const Failure failure = tracker_.preemption.restore(tracker_.gpus.all_contexts()))
        return {kCannotPreempt, failure.call};
      break;
  }
  return {};
}

Failure Commands::pause(const Request& request) {
  // `is_paused` is set before the gate closes, so a ckpt that reads 0 knows that the gate is open.
  tracker_.status.is_paused = 1;
  if (tracker_.gate.close(std::chrono::milliseconds(request.milliseconds), socket_)) return {};
  tracker_.status.is_paused = 0;
  return {kTimedOut, "the pause"};
}

Failure Commands::take_survey(Reply& reply) {
  for (const Block& block : std::exchange(tracker_.doomed, {})) tracker_.blocks.free(block);
  tracker_.gpus.release_reserves();
  shed_shelves(tracker_);
  tracker_.gpus.enter_any();
  CKPT_TRY(tracker_.allocations.open_windows());
  CKPT_TRY(survey_.take(tracker_.allocations, tracker_.gpus));
  CKPT_TRY(tracker_.gpus.describe());
  return describe(reply);
}

Failure Commands::describe(Reply& reply) const {
  reply.allocations = reinterpret_cast<std::uint64_t>(survey_.allocations.data());
  reply.chunks = reinterpret_cast<std::uint64_t>(survey_.chunks.data());
  reply.allocation_count = static_cast<std::uint32_t>(survey_.allocations.size());
  reply.chunk_count = static_cast<std::uint32_t>(survey_.chunks.size());
  return {};
}

Failure Commands::code(const Request& request, Reply& reply) {
  const bool is_encoding = request.command == Command::kEncode;
  reply.items = request.items;
  const auto items =
      std::span(reply.items).first(std::min<std::size_t>(request.count, reply.items.size()));
  const auto offset_of = [](const Item& item) { return item.slot * kSlotBytes + kPayloadOffset; };
  gpu::CodeCall call{.compress = request.compress};
  for (std::size_t i = 0; i < items.size(); ++i) {
    const Item& item = items[i];
    if (item.chunk >= survey_.chunks.size() || offset_of(item) >= ring_->bytes().size() ||
        item.payload_bytes > gpu::kChunkBytes) {
      return {kBadRequest, "an item"};
    }
    const auto shadow = shadows_.find(survey_.chunks[item.chunk].allocation);
    const bool is_shadowed = is_encoding && shadow != shadows_.end();
    if (!is_shadowed && !sampler_ && tracker_.status.is_paused == 0)
      return {kBadRequest, "a chunk in use"};
    call.transfers[call.count++] = {is_shadowed
                                        ? shadow->second.address() + survey_.offset_of(item.chunk)
                                        : survey_.address_of(item.chunk),
                                    ring_->address() + offset_of(item), item.payload_bytes};
    const std::uint32_t gpu = survey_.gpu_of(item.chunk);
    const bool has_company = i + 1 < items.size() && items[i + 1].chunk < survey_.chunks.size() &&
                             survey_.gpu_of(items[i + 1].chunk) == gpu;
    if (has_company) continue;
    CKPT_TRY(is_encoding ? queues_->encode(gpu, call) : queues_->decode(gpu, call));
    call.count = 0;
  }
  CKPT_TRY(queues_->wait());
  for (Item& item : is_encoding ? items : items.first(0))
    item.payload_bytes = encoded_bytes(ring_->bytes().subspan(offset_of(item)));
  return {};
}

Failure Commands::export_memory(Exchange& exchange) {
  for (std::uint32_t i = 0; i < exchange.request.count; ++i) {
    int fd = -1;
    CKPT_TRY(survey_.members[exchange.request.first + i].allocation->export_to(&fd));
    exchange.to_send.emplace_back(fd);
  }
  return {};
}

Failure Commands::release(const Request& request, Reply& reply) {
  // A write that got past the gate would be lost once the memory is freed. Found now, it only
  // fails the save.
  if (request.rehash != 0) {
    CKPT_TRY(survey_.compare(tracker_.gpus, reply.chunk));
  }
  if (survey_.chunks.empty()) return {};
  Status& status = tracker_.status;
  status.snapshot_id = request.snapshot_id;
  status.chunk_count = survey_.chunks.size();
  status.place = request.place;
  for (const auto& member : survey_.members) {
    CKPT_TRY(tracker_.allocations.evict(*member.allocation));
  }
  return {};
}

// The old memory cannot be exported a second time, nor checkpointed, so the job never gets it back.
Failure Commands::take_back(const Exchange& exchange) {
  const Request& request = exchange.request;
  std::map<std::uint32_t, ImportedMemory> old;
  Queues& queues = *queues_;
  const ScopeExit finish_copies([&] { queues.wait().ignore(); });
  for (std::uint32_t i = 0; i < request.count; ++i) {
    const std::uint32_t number = request.first + i;
    const auto& [allocation, address] = survey_.members[number];
    const std::uint32_t gpu = survey_.allocations[number].gpu;
    CKPT_TRY(driver().set_context(tracker_.gpus[gpu].context));
    CKPT_TRY(
        old[number].open(exchange.received[i].get(), allocation->bytes, static_cast<int>(gpu)));
    CKPT_TRY(tracker_.allocations.recreate(*allocation));
    CKPT_TRY(queues.copy(gpu, address, old[number].address(), allocation->bytes));
  }
  CKPT_TRY(queues.wait());
  for (std::uint32_t i = 0; i < request.count; ++i) {
    if ((request.shadows >> i & 1U) == 0) continue;
    const std::uint32_t number = request.first + i;
    const std::uint32_t gpu = survey_.allocations[number].gpu;
    void* context = nullptr;
    if (!retained_[gpu]) {
      CKPT_TRY(driver().retain_primary(&context, static_cast<int>(gpu)));
    }
    retained_[gpu] = true;
    shadows_.insert(old.extract(number));
    tracker_.shadow_bytes[gpu] += survey_.members[number].allocation->bytes;
  }
  return {};
}

// An allocation gets its memory only when a chunk of it comes, and ckpt frees each block
// afterwards. So the card never has much more than one copy of the job's memory.
Failure Commands::take_chunks(const Exchange& exchange) {
  const auto targets = std::span(exchange.request.targets).first(exchange.request.count);
  std::optional<std::uint32_t> gpu;
  for (const std::uint32_t chunk : targets) {
    if (chunk == kNoChunk) continue;
    if (chunk >= survey_.chunks.size() || (gpu && *gpu != survey_.gpu_of(chunk)))
      return {kBadRequest, "a target"};
    gpu = survey_.gpu_of(chunk);
  }
  if (!gpu) return {};
  tracker_.status.place = Place::kInStore;  // as in recreate()
  is_recreated_.resize(survey_.members.size());
  ImportedMemory block;
  const ScopeExit finish_copies([&] { queues_->wait().ignore(); });
  CKPT_TRY(driver().set_context(tracker_.gpus[*gpu].context));
  CKPT_TRY(block.open(exchange.received[0].get(), targets.size() * gpu::kChunkBytes,
                      static_cast<int>(*gpu)));
  for (std::size_t at = 0, run = 1; at < targets.size(); at += std::exchange(run, 1)) {
    const std::uint32_t chunk = targets[at];
    if (chunk == kNoChunk) continue;
    const std::uint32_t number = survey_.chunks[chunk].allocation;
    if (!is_recreated_[number]) {
      CKPT_TRY(tracker_.allocations.recreate(*survey_.members[number].allocation));
      is_recreated_[number] = true;
    }
    while (at + run < targets.size() && targets[at + run] == chunk + run &&
           survey_.chunks[chunk + run].allocation == number) {
      ++run;
    }
    CKPT_TRY(queues_->copy(*gpu, survey_.address_of(chunk), block.address() + at * gpu::kChunkBytes,
                           run * gpu::kChunkBytes));
  }
  return queues_->wait();
}

Failure Commands::recreate() {
  // The new memory has nothing in it, which a later ckpt could not tell from having taken it back.
  if (tracker_.status.place == Place::kHeld) tracker_.status.place = Place::kInStore;
  std::atomic<std::size_t> done = 0;
  return survey_.recreate(tracker_.allocations, tracker_.gpus, done);
}

Failure Commands::verify(Reply& reply) {
  Status& status = tracker_.status;
  if (std::ranges::any_of(status.gpus, [](const GpuStatus& gpu) { return gpu.absent_bytes > 0; }))
    return {kBadRequest, "memory that is absent"};
  for (std::uint32_t i = 0; status.place != Place::kHeld && i < survey_.chunks.size(); ++i) {
    const std::uint32_t original = survey_.chunks[i].original;
    if (original == i) continue;
    CKPT_TRY(queues_->copy(survey_.gpu_of(i), survey_.address_of(i), survey_.address_of(original),
                           gpu::kChunkBytes));
  }
  CKPT_TRY(queues_->wait());
  CKPT_TRY(survey_.compare(tracker_.gpus, reply.chunk));
  CKPT_TRY(tracker_.gpus.describe());
  status.place = Place::kOnGpu;
  is_recreated_.clear();
  // Nothing but shadows may keep the job from destroying a context once it runs.
  if (shadows_.empty()) {
    queues_.emplace(tracker_.gpus);
    ring_.reset();
  }
  return {};
}

Failure Commands::detach() {
  tracker_.gpus.enter_any();
  // The doomed blocks go first. Some may be loans, and a loan must not end while it is detached.
  for (const Block& block : std::exchange(tracker_.doomed, {})) tracker_.blocks.free(block);
  return tracker_.allocations.detach_loans();
}

void Commands::list_next_loans(Reply& reply) {
  for (const Allocation* allocation : tracker_.allocations.next_detached()) {
    reply.lender = allocation->loan.lender;
    reply.loans[reply.loan_count++] = allocation->loan.handle;
  }
}

Failure Commands::lend(Exchange& exchange) {
  const std::lock_guard lock(tracker_.mutex);
  tracker_.gpus.enter_any();
  for (const Handle handle : std::span(exchange.request.loans).first(exchange.request.count)) {
    const Allocation* allocation = tracker_.allocations.find(handle);
    if (allocation == nullptr || allocation->claims == 0) return {kBadRequest, "a loan"};
    int fd = -1;
    CKPT_TRY(allocation->export_to(&fd));
    exchange.to_send.emplace_back(fd);
  }
  return {};
}

Failure Commands::attach(const Exchange& exchange) {
  const std::vector<Allocation*> loans = tracker_.allocations.next_detached();
  const bool gives_up = exchange.request.count == 0;
  if (gives_up && !tracker_.borrower.has_ended(loans[0]->loan.lender)) return {kLenderLives};
  if (!gives_up && exchange.received.size() != loans.size())
    return {kNoHostResources, "descriptors"};
  tracker_.gpus.enter_any();
  for (std::size_t i = 0; i < loans.size(); ++i) {
    CKPT_TRY(tracker_.allocations.attach(*loans[i], gives_up ? -1 : exchange.received[i].get()));
  }
  return {};
}

}  // namespace ckpt::tracker
