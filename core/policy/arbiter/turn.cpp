#include "core/policy/arbiter/turn.h"

#include <algorithm>

#include "core/base/ranges.h"

namespace ckpt {
namespace {

using namespace std::chrono_literals;
using parking::GpuShare;
using OrderKind = parking::Order::Kind;

constexpr Clock::duration kMeasurePatience = 2s;
constexpr Clock::duration kRetryInterval = 10ms;
// A wake that takes longer goes on all the same, beside the next turn.
constexpr Clock::duration kGrantPatience = 1min;
constexpr Clock::duration kPatienceBeforeNoRoom = 5s;

std::uint64_t total_of(const BytesByGpu& bytes) {
  return sum_of(bytes, &BytesByGpu::value_type::second);
}

}  // namespace

Turn::Turn(std::shared_ptr<Sharer> asker, Clock::time_point now)
    : asker_(std::move(asker)),
      tenants_(asker_->tenants()),
      gpus_(asker_->needed_gpus()),
      deadline_(now + kMeasurePatience) {
  order_all({OrderKind::kMeasure});
}

void Turn::order_all(const parking::Order& order) const {
  for (const auto& tenant : tenants_) tenant->send(order);
}

bool Turn::has_answers() const { return std::ranges::all_of(tenants_, &TenantLink::has_finished); }

bool Turn::advance(const std::function<Surroundings()>& look_around, Clock::time_point now) {
  if (stage_ == Stage::kEvicting) return await_victims(now);
  if (!has_answers()) return now < deadline_ && !asker_->is_stopped();
  if (stage_ == Stage::kMeasuring) return decide(look_around(), now);
  finish(now);
  return false;
}

bool Turn::decide(Surroundings surroundings, Clock::time_point now) {
  const std::optional<Clock::time_point> since = asker_->waiting_since();
  asker_->put_off(now + kRetryInterval);
  // It may have come to need another GPU, which has a turn of its own.
  if (!since || asker_->has(&parking::Condition::is_paused) ||
      !std::ranges::includes(gpus_, asker_->needed_gpus())) {
    return false;
  }
  is_passing_ = surroundings.is_passing;
  for (Neighbour& neighbour : surroundings.neighbours) {
    if (is_passing_ && neighbour.standing == Sharer::Standing::kYields)
      neighbour.standing = Sharer::Standing::kKeeps;
  }
  levy_ = levy_for(*asker_, std::move(surroundings.neighbours), now);
  asker_->is_hopeless = !levy_.hopeless_gpus.empty();
  if (!levy_.is_ready) {
    for (const parking::Uuid& gpu : levy_.hopeless_gpus) {
      if (surroundings.is_known) refuse_on(gpu, now > *since + kPatienceBeforeNoRoom);
    }
    return false;
  }
  asker_->put_off(now);
  start_ = now;
  parked_bytes_ = total_of(asker_->bytes(&GpuShare::parked_bytes));
  for (const Levy::Due& due : levy_.dues) due.job->evict(due.bytes, due.is_idle, now);
  stage_ = Stage::kEvicting;
  return await_victims(now);
}

// Only the greatest, since the calls of the job's other processes may then fit.
void Turn::refuse_on(const parking::Uuid& gpu, bool has_waited_long) const {
  const auto wanted = [&](const auto& one) { return one->bytes(&GpuShare::wanted_bytes)[gpu]; };
  const auto& greediest = std::ranges::max(tenants_, {}, wanted);
  if (wanted(greediest) > 0) {
    greediest->send({OrderKind::kRefuse});
  } else if (has_waited_long && !asker_->has(&parking::Condition::is_stranded)) {
    greediest->send({OrderKind::kNoRoom});
  }
}

bool Turn::await_victims(Clock::time_point now) {
  using State = Eviction::State;
  const auto count = [&](State state) {
    return static_cast<std::size_t>(std::ranges::count(
        levy_.dues, state, [](const Levy::Due& due) { return due.job->eviction_state(); }));
  };
  if (count(State::kDone) == levy_.dues.size()) {
    order_all({.kind = OrderKind::kGrant, .is_final = 1});
    stage_ = Stage::kGranting;
    deadline_ = now + kGrantPatience;
    return true;
  }
  if (count(State::kStopping) + count(State::kLeaving) == 0) {
    // Any order ends its wait for memory.
    if (is_waking_) order_all({OrderKind::kMeasure});
    return false;
  }
  // It takes each piece as it becomes free, so that both directions of the link are busy.
  if (!is_waking_ && parked_bytes_ > 0 &&
      count(State::kLeaving) + count(State::kDone) == levy_.dues.size()) {
    is_waking_ = true;
    order_all({OrderKind::kGrant});
  }
  return true;
}

void Turn::finish(Clock::time_point now) {
  const bool has_moved = parked_bytes_ > 0 || !levy_.dues.empty();
  asker_->note_grant(has_moved ? now - start_ : Clock::duration(),
                     sum_of(levy_.dues, [](const Levy::Due& due) { return total_of(due.bytes); }),
                     is_passing_, now);
  for (const Levy::Due& due : levy_.dues) {
    if (due.is_idle) due.job->review_idleness();
  }
}

}  // namespace ckpt
