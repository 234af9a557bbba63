#include "core/policy/arbiter/arbiter.h"

#include <algorithm>

namespace ckpt {
namespace {

using namespace std::chrono_literals;
using parking::Condition;
using parking::GpuShare;
using Gpus = std::set<parking::Uuid>;

// For the tenants of an arbiter that has died to find this one.
constexpr Clock::duration kGatheringTime = 300ms;
// A process closes its socket before the driver has taken its memory back.
constexpr Clock::duration kLeavingTime = 3s;

bool overlap(const Gpus& some, const Gpus& others) {
  return std::ranges::any_of(some, [&](const auto& gpu) { return others.contains(gpu); });
}

}  // namespace

Arbiter::Arbiter(Clock::time_point now) : unknown_until_(now + kGatheringTime) {}

void Arbiter::admit(std::shared_ptr<TenantLink> tenant, Clock::time_point now) {
  ++comings_and_goings_;
  const auto job = std::ranges::find_if(jobs_, [&](const auto& one) {
    return tenant->report().kind == parking::Report::Kind::kTenant && one->is_job_of(*tenant);
  });
  if (job != jobs_.end()) return (*job)->add(std::move(tenant));
  jobs_.push_back(std::make_shared<Sharer>(std::move(tenant), now));
}

void Arbiter::advance(Clock::time_point now) {
  for (const auto& job : jobs_) {
    for (const auto& tenant : job->tenants()) {
      if (!tenant->is_gone() || job->is_claim()) continue;
      comings_and_goings_ += 1 + tenant->changes();
      if (tenant->condition().total(&GpuShare::movable_bytes) > 0)
        unknown_until_ = now + kLeavingTime;
    }
    job->advance(now);
  }
  std::erase_if(jobs_, [](const auto& job) {
    return job->tenants().empty() && job->eviction_state() >= Eviction::State::kDone;
  });
  for (auto turn = turns_.begin(); turn != turns_.end();) {
    const bool goes_on = turn->advance([&] { return surroundings_of(turn->asker(), now); }, now);
    turn = goes_on ? std::next(turn) : turns_.erase(turn);
  }
  start_turns(now);
}

bool Arbiter::has_work() const {
  return has_turns() || std::ranges::any_of(jobs_, [](const auto& job) {
           return job->waiting_since() || job->eviction_state() < Eviction::State::kDone;
         });
}

// By the time of asking, but each goes before those that it outranks.
Arbiter::Queue Arbiter::queue(Clock::time_point now) const {
  Queue waiting = jobs_;
  std::erase_if(waiting, [](const auto& job) { return !job->waiting_since(); });
  std::ranges::sort(waiting, {}, [&](const auto& job) {
    return std::pair(!job->is_in_slice(now), job->waiting_since());
  });
  Queue ordered;
  for (const auto& job : waiting) {
    ordered.insert(
        std::ranges::find_if(ordered, [&](const auto& one) { return job->outranks(*one); }), job);
  }
  Queue first = ordered;
  std::erase_if(first, [](const auto& job) { return !job->is_in_the_way(); });
  std::erase_if(ordered, [](const auto& job) { return job->is_in_the_way(); });
  ordered.insert(ordered.begin(), first.begin(), first.end());
  return ordered;
}

bool Arbiter::has_turn(const Sharer& job) const {
  return std::ranges::any_of(turns_, [&](const Turn& turn) { return &turn.asker() == &job; });
}

void Arbiter::start_turns(Clock::time_point now) {
  Gpus taken;
  for (const Turn& turn : turns_) taken.insert(turn.gpus().begin(), turn.gpus().end());
  for (const auto& job : queue(now)) {
    if (!job->is_due(now) || has_turn(*job)) continue;
    const Gpus gpus = job->needed_gpus();
    if (!overlap(gpus, taken)) turns_.emplace_back(job, now);
    // Even without a turn, so that one with several GPUs gets them all at some time.
    taken.insert(gpus.begin(), gpus.end());
  }
}

Turn::Surroundings Arbiter::surroundings_of(const Sharer& asker, Clock::time_point now) const {
  const Queue waiting = queue(now);
  const auto place_of = [&](const Sharer& job) {
    return std::ranges::find(waiting, &job, &std::shared_ptr<Sharer>::get);
  };
  // Jobs that keep coming and going must not turn a refusal into a hang.
  const Clock::time_point waited_out = asker.waiting_since().value_or(now) + 3 * kLeavingTime;
  Turn::Surroundings found{.is_known = now >= std::min(unknown_until_, waited_out)};
  for (const auto& job : jobs_) {
    if (job.get() == &asker) continue;
    const bool is_ahead =
        place_of(*job) < place_of(asker) && (has_turn(*job) || job->holds_place());
    found.is_passing =
        found.is_passing || (is_ahead && overlap(job->needed_gpus(), asker.needed_gpus()));
    found.neighbours.push_back(
        {job, has_turn(*job) ? Sharer::Standing::kKeeps : job->standing(asker, is_ahead, now)});
  }
  return found;
}

parking::Neighbours Arbiter::neighbours_of(const TenantLink& asker, Clock::time_point now) const {
  const parking::Uuid& gpu = asker.condition().gpus[0].uuid;
  parking::Neighbours answer{.version = 1 + comings_and_goings_};
  bool is_steady = now >= unknown_until_;
  for (const auto& job : jobs_) {
    const std::uint64_t movable = job->bytes(&GpuShare::movable_bytes)[gpu];
    const std::uint64_t parked = job->bytes(&GpuShare::parked_bytes)[gpu];
    const bool is_own = job->is_job_of(asker);
    if (movable + parked > 0 && job->has(&Condition::is_changing) && (!is_own || parked > 0))
      is_steady = false;
    if (is_own) {
      answer.own_bytes = parked;
      answer.version += parked;
      continue;
    }
    if (movable > 0 && job->has(&Condition::is_paused)) is_steady = false;
    if (!job->is_stuck(now)) answer.others_bytes += movable;
    for (const auto& tenant : job->tenants()) {
      if (movable + parked > 0) answer.version += tenant->changes();
    }
  }
  if (!is_steady) answer.version = 0;
  return answer;
}

}  // namespace ckpt
