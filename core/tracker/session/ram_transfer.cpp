#include "core/tracker/session/ram_transfer.h"

#include <algorithm>

#include "core/agent/thread.h"
#include "core/tracker/chunk_order.h"

namespace ckpt::tracker {
namespace {

constexpr std::size_t kLanesMax = 16;
// These fill PCIe 5, and each one more has slots to pin. Saving also has pages to fault in.
constexpr std::size_t kLoadingLanesMax = 12;

struct Work {
  Tracker& tracker;
  const Request& request;
  std::vector<std::uint32_t> chunks;
  std::atomic<std::size_t> next = 0;
  std::atomic<std::size_t> mapped = 0;  // allocations
  std::atomic<bool> has_failed = false;
  PinnedMemory slots;
};

class Lane {
 public:
  void assign(Work& work, std::size_t number) {
    work_ = &work;
    first_slot_ = 2 * number;
  }
  void run() {
    adopt_this_thread();
    failure_ = transfer();
    if (failure_) work_->has_failed = true;
  }
  Failure failure() const { return failure_; }

 private:
  struct Slot {
    Queues queues;
    std::size_t offset;
    std::optional<std::uint32_t> chunk;
  };

  Failure transfer() {
    Gpus& gpus = work_->tracker.gpus;
    std::array<Slot, 2> slots = {
        {{Queues(gpus), first_slot_ * kSlotBytes}, {Queues(gpus), (first_slot_ + 1) * kSlotBytes}}};
    do {
      for (Slot& slot : slots) {
        CKPT_TRY(finish(slot));
        const std::size_t index = work_->next++;
        if (index >= work_->chunks.size() || work_->has_failed) continue;
        CKPT_TRY(start(slot, work_->chunks[index]));
      }
    } while (slots[0].chunk || slots[1].chunk);
    return {};
  }

  bool is_saving() const { return work_->request.command == Command::kSaveToRam; }

  Failure start(Slot& slot, std::uint32_t chunk) {
    const Survey& survey = work_->tracker.survey;
    slot.chunk = chunk;
    gpu::CodeCall call{{{survey.address_of(chunk), work_->slots.address() + slot.offset}}, 1, 1};
    if (is_saving()) return slot.queues.encode(survey.gpu_of(chunk), call);
    const Bytes payload = work_->tracker.ram.find(survey.hash_of(chunk));
    // Through the cache, from where the GPU reads it. Non-temporal stores are a quarter slower.
    std::memcpy(&work_->slots.bytes()[slot.offset], payload.data(), payload.size());
    while (work_->mapped <= survey.chunks[chunk].allocation) {
      if (work_->has_failed) return {};
      ::usleep(50);
    }
    call.transfers[0].payload_bytes = static_cast<std::uint32_t>(payload.size());
    return slot.queues.decode(survey.gpu_of(chunk), call);
  }

  Failure finish(Slot& slot) {
    const std::optional<std::uint32_t> chunk = std::exchange(slot.chunk, std::nullopt);
    if (!chunk) return {};
    CKPT_TRY(slot.queues.wait());
    if (!is_saving()) return {};
    const Bytes bytes = work_->slots.bytes().subspan(slot.offset);
    work_->tracker.ram.add(work_->tracker.survey.hash_of(*chunk), bytes.first(encoded_bytes(bytes)),
                           cursor_);
    return {};
  }

  Work* work_ = nullptr;
  std::size_t first_slot_ = 0;
  RamArena::Cursor cursor_;
  Failure failure_;
};

// The calling thread does `beside` first, and then becomes a lane too.
template <typename Beside>
Failure run_lanes(Work& work, Beside beside) {
  if (work.chunks.empty()) return beside();
  alternate_gpus(work.chunks,
                 [&](std::uint32_t chunk) { return work.tracker.survey.gpu_of(chunk); });
  const std::size_t count = std::clamp<std::size_t>(
      std::min<std::size_t>(work.request.threads, work.chunks.size() / 16), 1,
      work.request.command == Command::kSaveToRam ? kLanesMax : kLoadingLanesMax);
  CKPT_TRY(
      work.slots.open(work.tracker.gpus[work.tracker.survey.gpu_of(0)], 2 * count * kSlotBytes));
  std::array<Lane, kLanesMax> lanes;
  std::array<agent::Thread, kLanesMax> threads;
  for (std::size_t i = 0; i < count; ++i) lanes[i].assign(work, i);
  // If a thread cannot start, the others do its share.
  for (std::size_t i = 1; i < count; ++i)
    threads[i].start<&Lane::run>(&lanes[i], work.request.cpus);
  const Failure own = beside();
  if (own) work.has_failed = true;
  lanes[0].run();
  for (agent::Thread& thread : threads) thread.join();
  for (const Lane& lane : lanes) {
    CKPT_TRY(lane.failure());
  }
  return own;
}

std::vector<std::uint32_t> chunks_to_transfer(const Survey& survey) {
  std::vector<std::uint32_t> chunks;
  for (std::uint32_t i = 0; i < survey.chunks.size(); ++i) {
    if (survey.needs_transfer(i)) chunks.push_back(i);
  }
  return chunks;
}

}  // namespace

Failure save_to_ram(Tracker& tracker, const Request& request) {
  Work work{tracker, request, chunks_to_transfer(tracker.survey)};
  std::vector<Hash> wanted;
  wanted.reserve(work.chunks.size());
  for (const std::uint32_t chunk : work.chunks) wanted.push_back(tracker.survey.hash_of(chunk));
  if (!tracker.ram.prepare_for(wanted, kLanesMax)) return {kNoHostResources, "mmap"};
  std::erase_if(work.chunks, [&](std::uint32_t chunk) {
    return !tracker.ram.find(tracker.survey.hash_of(chunk)).empty();
  });
  return run_lanes(work, [] { return Failure(); });
}

Failure load_from_ram(Tracker& tracker, const Request& request) {
  Work work{tracker, request, chunks_to_transfer(tracker.survey)};
  return run_lanes(work, [&] {
    return tracker.survey.recreate(tracker.allocations, tracker.gpus, work.mapped);
  });
}

}  // namespace ckpt::tracker
