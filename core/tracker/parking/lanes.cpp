#include "core/tracker/parking/lanes.h"

#include <algorithm>

namespace ckpt::tracker {
namespace {

// Their slots together fit where the reserve was. While one lane waits for a kernel or the disk,
// the others keep the link busy.
constexpr std::size_t kLanesPerGpu = 5;
constexpr std::size_t kBatchChunks = 3;
constexpr std::size_t kLaneBytes = kBatchChunks * kSlotBytes;
// Each lane has a shelf of its own, which a small job would leave mostly empty.
constexpr std::size_t kChunksPerLane = 32;

}  // namespace

class Lanes::Lane {
 public:
  Lane(Lanes& all, Crew& crew, std::size_t number)
      : all_(all), crew_(crew), number_(number), queues_(all.gpus_) {}

  void start() { is_started_ = thread_.start<&Lane::run>(this, {}); }
  void wait_until_queued() { thread_.join(); }
  Failure finish() {
    if (!is_started_) run();
    thread_.join();
    const Failure unfinished = queues_.wait();
    return failure_ ? failure_ : unfinished;
  }

 private:
  using Batch = std::span<const std::uint32_t>;

  void run() {
    adopt_this_thread();
    failure_ = {};
    while (!all_.has_failed_) {
      const std::size_t first = crew_.next.fetch_add(kBatchChunks);
      if (first >= crew_.chunks.size()) return;
      const Batch rest = Batch(crew_.chunks).subspan(first);
      const Batch batch = rest.first(std::min(kBatchChunks, rest.size()));
      const bool is_attended = rest.size() > all_.unattended_;
      failure_ = all_.direction_ == Direction::kOut ? send(batch) : fetch(batch, is_attended);
      if (failure_) all_.has_failed_ = true;
    }
  }

  const Gpu& gpu() const { return all_.gpus_[crew_.gpu]; }
  Address scratch(std::size_t slot) const {
    return crew_.scratch + number_ * kLaneBytes + slot * kSlotBytes;
  }

  // Pinning takes milliseconds, so a lane that never meets the disk does without.
  Failure find_disk_slot(std::size_t slot, std::byte*& found) {
    if (disk_slots_.bytes().empty()) {
      CKPT_TRY(disk_slots_.open(gpu(), kLaneBytes));
    }
    found = &disk_slots_.bytes()[slot * kSlotBytes];
    return {};
  }

  Failure send(Batch batch) {
    const Survey& survey = *all_.survey_;
    gpu::CodeCall call{.compress = 1};
    for (; call.count < batch.size(); ++call.count)
      call.transfers[call.count] = {survey.address_of(batch[call.count]), scratch(call.count)};
    const std::size_t sizes = number_ * kBatchChunks * sizeof(std::uint32_t);
    CKPT_TRY(queues_.encode(crew_.gpu, call));
    CKPT_TRY(
        queues_.gather_words(crew_.gpu, crew_.sizes.address() + sizes,
                             scratch(0) + gpu::kChunkBytes + offsetof(gpu::Plan, payload_bytes),
                             kSlotBytes, call.count));
    CKPT_TRY(queues_.wait());

    std::array<Shelves::Place, kBatchChunks> places;
    std::array<std::byte*, kBatchChunks> to_write{};
    for (std::size_t i = 0; i < batch.size(); ++i) {
      const auto bytes =
          load<std::uint32_t>(crew_.sizes.bytes().subspan(sizes + i * sizeof(std::uint32_t)));
      if (bytes == 0 || bytes > gpu::kChunkBytes) return {kWrongKernels, "ckpt_encode"};
      CKPT_TRY(all_.shelves_.take(cursor_, bytes, places[i]));
      std::byte* to = all_.shelves_.memory_of(places[i], gpu()).data();
      if (to == nullptr) {
        CKPT_TRY(find_disk_slot(i, to));
        to_write[i] = to;
      }
      CKPT_TRY(queues_.copy_out(crew_.gpu, to, scratch(i), bytes));
    }
    CKPT_TRY(queues_.wait());
    for (std::size_t i = 0; i < batch.size(); ++i) {
      if (to_write[i] != nullptr) {
        CKPT_TRY(all_.shelves_.write(places[i], to_write[i]));
      }
      all_.shelves_.note(survey.hash_of(batch[i]), places[i]);
    }
    return {};
  }

  bool is_admitted(std::uint32_t chunk) const {
    const std::size_t allocation = all_.survey_->chunks[chunk].allocation;
    while (all_.admitted_ <= allocation && !all_.is_finishing_) ::usleep(50);
    return all_.admitted_ > allocation;
  }

  // The queue's order keeps the scratch safe without a wait, but not the disk's slots.
  Failure fetch(Batch batch, bool must_wait) {
    gpu::CodeCall call{};
    for (const std::uint32_t chunk : batch) {
      if (all_.is_finishing_ && !is_admitted(chunk)) break;
      const std::optional<Shelves::Place> place = all_.shelves_.find(all_.survey_->hash_of(chunk));
      if (!place) return {kWrongBytes, "a parked chunk"};
      std::byte* from = all_.shelves_.memory_of(*place, gpu()).data();
      if (from == nullptr) {
        CKPT_TRY(find_disk_slot(call.count, from));
        CKPT_TRY(all_.shelves_.read(*place, from));
        must_wait = true;
      }
      CKPT_TRY(queues_.copy_in(crew_.gpu, scratch(call.count), from, place->bytes));
      if (!is_admitted(chunk)) break;
      call.transfers[call.count] = {all_.survey_->address_of(chunk), scratch(call.count),
                                    place->bytes};
      ++call.count;
    }
    if (call.count > 0) {
      CKPT_TRY(queues_.decode(crew_.gpu, call));
    }
    return must_wait ? queues_.wait() : Failure();
  }

  Lanes& all_;
  Crew& crew_;
  const std::size_t number_;
  Shelves::Cursor cursor_;
  PinnedMemory disk_slots_;
  Queues queues_;
  agent::Thread thread_;
  bool is_started_ = false;
  Failure failure_;
};

Lanes::~Lanes() {
  for (const Lane* lane : lanes_) delete lane;
  for (const Crew& crew : crews_) {
    if (crew.host_scratch.bytes().empty() && !driver().set_context(gpus_[crew.gpu].context))
      driver().free(crew.scratch).ignore();
  }
}

Failure Lanes::open(const Survey& survey, const std::vector<std::uint32_t>& chunks) {
  survey_ = &survey;
  std::array<std::size_t, kGpusMax> counts{};
  for (const std::uint32_t chunk : chunks) ++counts[survey.gpu_of(chunk)];
  for (std::uint32_t gpu = 0; gpu < kGpusMax; ++gpu) {
    CKPT_TRY(add_crew(gpu, counts[gpu]));
  }
  return {};
}

Failure Lanes::add_crew(std::uint32_t gpu, std::size_t chunks) {
  if (chunks == 0) return {};
  const std::size_t count = std::min(1 + chunks / kChunksPerLane, kLanesPerGpu);
  Crew& crew = crews_.emplace_back();
  crew.gpu = gpu;
  CKPT_TRY(driver().set_context(gpus_[gpu].context));
  if (driver().allocate(&crew.scratch, count * kLaneBytes)) {
    CKPT_TRY(crew.host_scratch.open(gpus_[gpu], count * kLaneBytes));
    crew.scratch = crew.host_scratch.address();
  }
  if (direction_ == Direction::kOut) {
    CKPT_TRY(crew.sizes.open(gpus_[gpu], count * kBatchChunks * sizeof(std::uint32_t)));
  }
  for (std::size_t number = 0; number < count; ++number)
    lanes_.push_back(new Lane(*this, crew, number));
  return {};
}

void Lanes::start(const std::vector<std::uint32_t>& chunks, std::size_t unattended) {
  unattended_ = unattended;
  admitted_ = 0;
  is_finishing_ = has_failed_ = false;
  for (Crew& crew : crews_) {
    crew.chunks = chunks;
    std::erase_if(crew.chunks,
                  [&](std::uint32_t chunk) { return survey_->gpu_of(chunk) != crew.gpu; });
    crew.next = 0;
  }
  for (Lane* lane : lanes_) lane->start();
}

void Lanes::wait_until_queued() {
  for (Lane* lane : lanes_) lane->wait_until_queued();
}

Failure Lanes::finish() {
  is_finishing_ = true;
  Failure first;
  for (Lane* lane : lanes_) {
    const Failure failure = lane->finish();
    if (!first) first = failure;
  }
  return first;
}

}  // namespace ckpt::tracker
