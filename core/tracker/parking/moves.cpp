#include "core/tracker/parking/moves.h"

#include <poll.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <set>

#include "core/tracker/tracker.h"

namespace ckpt::tracker {
namespace {

// A wave ends when it has this much to send, or to free. Each costs a millisecond or two.
constexpr std::size_t kWaveNewChunks = 512;
constexpr std::size_t kWaveChunks = 4096;
// The link moves this many while the driver maps one allocation.
constexpr std::size_t kChunksPerMapping = 12;

std::vector<Hash> parked_contents(Allocations& allocations) {
  std::vector<Hash> contents;
  for (const Allocations::Movable& one : allocations.parked()) {
    for (const gpu::Digest& digest : one.allocation->parked_chunks)
      contents.push_back({digest.low, digest.high});
  }
  return contents;
}

// How often each chunk would cross the link, out and back together.
enum Crossings : std::uint8_t { kNever, kOnlyBack, kBothWays };

std::vector<Crossings> crossings_of(const Survey& survey, const Shelves& shelves) {
  std::vector<Crossings> crossings(survey.chunks.size(), kNever);
  for (std::uint32_t i = 0; i < crossings.size(); ++i) {
    if (!survey.is_zero(i)) crossings[i] = shelves.find(survey.hash_of(i)) ? kOnlyBack : kBothWays;
  }
  return crossings;
}

bool has_data(const Allocations::Movable& one) {
  return std::ranges::count(one.allocation->parked_chunks, 0U, &gpu::Digest::is_zero) > 0;
}

// Those of zeros come last, so that they are mapped while the link is busy with the others.
Survey survey_of_parked(Allocations& allocations) {
  std::vector<Allocations::Movable> members = allocations.parked();
  std::ranges::sort(members, {}, [](const Allocations::Movable& one) {
    return std::pair(!has_data(one), one.address);
  });
  Survey survey;
  for (const Allocations::Movable& member : members)
    survey.add(member, member.allocation->parked_chunks);
  return survey;
}

bool is_free(std::uint64_t bytes) {
  std::size_t free_bytes = 0;
  std::size_t total_bytes = 0;
  return driver().memory_info(&free_bytes, &total_bytes) || free_bytes >= bytes;
}

Failure give_memory(Tracker& tracker, const Survey& survey, std::size_t allocation, Queues& queues,
                    int socket) {
  for (pollfd order{socket, POLLIN, 0};;) {
    const Failure failure = survey.recreate(allocation, tracker.allocations, tracker.gpus, queues);
    if (failure.code != kOutOfMemory || order.fd < 0) return failure;
    // A try that fails keeps the job that is leaving out of the driver for milliseconds.
    do {
      if (::poll(&order, 1, 1) != 0) order.fd = -1;
    } while (order.fd >= 0 && !is_free(survey.members[allocation].allocation->bytes));
  }
}

}  // namespace

Departure::Departure(Tracker& tracker)
    : tracker_(tracker),
      reserves_(tracker.gpus),
      lanes_(tracker.gpus, tracker.shelves, Lanes::Direction::kOut) {}

Failure Departure::plan(const parking::Order& order) {
  Shelves& shelves = tracker_.shelves;
  tracker_.gpus.enter_any();
  for (const Block& block : std::exchange(tracker_.doomed, {})) tracker_.blocks.free(block);
  CKPT_TRY(survey_.take(tracker_.allocations, tracker_.gpus));
  std::vector<Hash> contents = parked_contents(tracker_.allocations);
  for (std::uint32_t i = 0; i < survey_.chunks.size(); ++i) {
    if (survey_.needs_transfer(i)) contents.push_back(survey_.hash_of(i));
  }
  shelves.keep_only(std::move(contents), order.ram_bytes);

  const std::vector<Crossings> crossings = crossings_of(survey_, shelves);
  std::vector<std::pair<double, std::uint32_t>> by_cost;
  for (std::uint32_t i = 0; i < survey_.members.size(); ++i) {
    if (survey_.members[i].allocation->is_offered) continue;
    const AllocationInfo& info = survey_.allocations[i];
    const auto own = std::span(crossings).subspan(info.first_chunk, info.chunks);
    by_cost.emplace_back(std::accumulate(own.begin(), own.end(), 0.0) / info.chunks, i);
  }
  std::ranges::sort(by_cost);
  std::array<std::uint64_t, kGpusMax> freed{};
  std::set<Hash> sent;
  std::vector<std::uint32_t> all_new;
  for (const auto& [cost, allocation] : by_cost) {
    const std::uint32_t gpu = survey_.allocations[allocation].gpu;
    if (freed[gpu] >= order.bytes[gpu]) continue;
    freed[gpu] += survey_.members[allocation].allocation->bytes;
    Leaver& leaver = leavers_.emplace_back(Leaver{allocation});
    for (const std::uint32_t chunk : survey_.chunks_of(allocation)) {
      if (crossings[chunk] != kBothWays || !sent.insert(survey_.hash_of(chunk)).second) continue;
      leaver.new_chunks.push_back(chunk);
      all_new.push_back(chunk);
    }
  }
  return lanes_.open(survey_, all_new);
}

Failure Departure::carry_out() {
  for (std::span<const Leaver> rest = leavers_; !rest.empty();) {
    std::size_t count = 0;
    for (std::size_t to_send = 0, to_free = 0;
         count < rest.size() && to_send < kWaveNewChunks && to_free < kWaveChunks; ++count) {
      to_send += rest[count].new_chunks.size();
      to_free += survey_.allocations[rest[count].allocation].chunks;
    }
    CKPT_TRY(free_wave(rest.first(count)));
    rest = rest.subspan(count);
  }
  return {};
}

Failure Departure::free_wave(std::span<const Leaver> wave) {
  std::vector<std::uint32_t> to_send;
  Survey part;
  for (const auto& [allocation, new_chunks] : wave) {
    to_send.insert(to_send.end(), new_chunks.begin(), new_chunks.end());
    part.add(survey_.members[allocation], survey_.digests_of(allocation));
  }
  if (!to_send.empty()) {
    lanes_.start(to_send);
    CKPT_TRY(lanes_.finish());
  }
  // A write that got past the gate would be lost once the memory is freed.
  std::uint32_t wrong = 0;
  CKPT_TRY(part.compare(tracker_.gpus, wrong));
  for (std::uint32_t i = 0; i < part.members.size(); ++i) {
    CKPT_TRY(driver().set_context(tracker_.gpus[part.allocations[i].gpu].context));
    CKPT_TRY(tracker_.allocations.park(*part.members[i].allocation, part.digests_of(i)));
  }
  return {};
}

Failure wake_parked(Tracker& tracker, int socket) {
  const FreedReserves reserves(tracker.gpus);
  const Survey survey = survey_of_parked(tracker.allocations);
  std::vector<std::uint32_t> chunks(survey.chunks.size());
  std::iota(chunks.begin(), chunks.end(), 0);
  std::erase_if(chunks, [&](std::uint32_t chunk) { return survey.is_zero(chunk); });
  Lanes lanes(tracker.gpus, tracker.shelves, Lanes::Direction::kIn);
  CKPT_TRY(lanes.open(survey, chunks));

  const auto blank = std::ranges::count_if(survey.members, std::not_fn(has_data));
  lanes.start(chunks, static_cast<std::size_t>(blank) * kChunksPerMapping);
  Queues queues(tracker.gpus);
  Survey fetched;
  Failure shortage;
  std::size_t arrived = 0;
  for (; arrived < survey.members.size(); lanes.admit(++arrived)) {
    const Allocations::Movable& member = survey.members[arrived];
    const bool is_fetched = has_data(member);
    // Mapping keeps the lanes out of the driver, so the link first gets enough to go on with.
    if (!is_fetched) lanes.wait_until_queued();
    shortage = give_memory(tracker, survey, arrived, queues, socket);
    if (shortage) break;
    if (is_fetched) fetched.add(member, member.allocation->parked_chunks);
  }
  Failure failure = lanes.finish();
  std::uint32_t wrong = 0;
  if (const Failure uncleared = queues.wait(); !failure) failure = uncleared;
  if (!failure) failure = fetched.compare(tracker.gpus, wrong);
  for (std::size_t i = 0; i < survey.members.size(); ++i) {
    Allocation& allocation = *survey.members[i].allocation;
    if (!failure && i < arrived) {
      tracker.allocations.unpark(allocation);
    } else {
      tracker.allocations.evict(allocation).ignore();
    }
  }
  return failure ? failure : shortage;
}

void shed_shelves(Tracker& tracker) {
  tracker.shelves.keep_only(parked_contents(tracker.allocations), 0);
  tracker.shelves.shed();
}

}  // namespace ckpt::tracker
