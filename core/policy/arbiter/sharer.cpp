#include "core/policy/arbiter/sharer.h"

#include <algorithm>
#include <csignal>

#include "core/os/host.h"

namespace ckpt {
namespace {

using namespace std::chrono_literals;
using parking::Condition;
using parking::GpuShare;

// So swapping takes at most a thirteenth of the time.
constexpr int kSliceFactor = 12;
constexpr Clock::duration kShortestSlice = 1s;
constexpr Clock::duration kLongestSlice = 15min;
// A job that is suspended, or that a dead command has left paused, may stay so.
constexpr Clock::duration kPatienceWithPaused = 1min;
// A shorter gap in its work is not taken for idleness. It grows for a job whose gaps are longer.
constexpr Clock::duration kShortestGrace = 20ms;
constexpr Clock::duration kRestAfterDecline = 50ms;
constexpr Clock::duration kRestWhenStuck = 30s;

}  // namespace

Sharer::Sharer(std::shared_ptr<TenantLink> first, Clock::time_point now)
    : tenants_{std::move(first)},
      user_(tenants_[0]->user()),
      terms_(tenants_[0]->report().terms),
      is_claim_(tenants_[0]->report().kind == parking::Report::Kind::kClaim),
      slice_start_(
          tenants_[0]->condition().total(&GpuShare::parked_bytes) == 0 ? now : Clock::time_point()),
      grace_(kShortestGrace) {}

Sharer::~Sharer() {
  for (const ProcessId& id : continued_) send_signal(id, SIGSTOP);
}

bool Sharer::is_job_of(const TenantLink& tenant) const {
  const parking::Terms& theirs = tenant.report().terms;
  return !is_claim_ && tenant.user() == user_ && theirs.job == terms_.job &&
         theirs.pid_namespace == terms_.pid_namespace;
}

void Sharer::advance(Clock::time_point now) {
  std::erase_if(tenants_, [](const auto& one) { return one->is_gone(); });
  const bool waits = std::ranges::any_of(
      tenants_, [](const auto& one) { return one->condition().want != parking::Want::kNothing; });
  waiting_since_ = waits ? std::optional(waiting_since_.value_or(now)) : std::nullopt;
  is_hopeless = is_hopeless && waits;
  is_in_the_way_ = is_in_the_way_ && waits;
  if (!has(&Condition::is_paused) || has(&Condition::has_command)) last_unforsaken_ = now;
  if (eviction_) {
    continue_stopped();
    eviction_->advance(now);
    if (eviction_->is_over()) end_eviction(now);
  } else if (terms_.idle_ms > 0 && now >= spared_until_ && !has(&Condition::is_paused) &&
             std::cmp_greater_equal(idle_time(now) / 1ms, terms_.idle_ms) &&
             !bytes(&GpuShare::movable_bytes).empty() && !is_stopped()) {
    // No turn reviews this park, so a longer grace would last for ever.
    grace_ = std::min(grace_, idle_time(now));
    review_idleness();
    evict({}, true, now);
  }
}

bool Sharer::outranks(const Sharer& other) const {
  if (is_claim_ || other.is_claim_) return !other.is_claim_;
  return user_ == other.user_ && terms_.priority > other.terms_.priority;
}

BytesByGpu Sharer::bytes(std::uint64_t GpuShare::*which) const {
  BytesByGpu total;
  for (const auto& tenant : tenants_) {
    for (const auto& [gpu, bytes] : tenant->bytes(which)) total[gpu] += bytes;
  }
  return total;
}

std::set<parking::Uuid> Sharer::needed_gpus() const {
  std::set<parking::Uuid> gpus;
  for (const auto& tenant : tenants_) {
    for (const GpuShare& gpu : tenant->condition().gpus) {
      const bool is_stopped_there = tenant->condition().is_parked != 0 && gpu.movable_bytes > 0;
      if (is_stopped_there || gpu.parked_bytes + gpu.wanted_bytes > 0) gpus.insert(gpu.uuid);
    }
  }
  return gpus;
}

bool Sharer::has(std::uint32_t Condition::*quality) const {
  return std::ranges::any_of(tenants_,
                             [&](const auto& one) { return one->condition().*quality != 0; });
}

bool Sharer::runs_on(const parking::Uuid& gpu) const {
  return std::ranges::any_of(tenants_, [&](const auto& one) {
    return one->condition().is_parked == 0 &&
           std::ranges::count(one->condition().gpus, gpu, &GpuShare::uuid) > 0;
  });
}

bool Sharer::is_silent() const { return !std::ranges::all_of(tenants_, &TenantLink::has_finished); }

bool Sharer::is_stopped() const {
  return std::ranges::any_of(
      tenants_, [](const auto& one) { return status_or_blank(one->process().pid).state == 'T'; });
}

Clock::duration Sharer::idle_time(Clock::time_point now) const {
  if (waiting_since_ || has(&Condition::is_busy)) return {};
  Clock::time_point last = last_grant_;
  for (const auto& tenant : tenants_) last = std::max(last, tenant->last_use());
  return now - last;
}

Clock::duration Sharer::slice() const {
  return std::clamp(kSliceFactor * swap_time_, kShortestSlice, kLongestSlice);
}

void Sharer::note_grant(Clock::duration cost, std::uint64_t taken, bool has_passed,
                        Clock::time_point now) {
  if (!is_in_slice(now)) {
    slice_start_ = has_passed ? Clock::time_point() : now;
    swap_time_ = {};
    taken_ = 0;
  }
  swap_time_ += cost;
  taken_ += taken;
  last_grant_ = now;
  waiting_since_.reset();
}

Sharer::Standing Sharer::standing(const Sharer& asker, bool is_ahead_of_asker,
                                  Clock::time_point now) const {
  if (is_stuck(now)) return Standing::kStuck;
  // A claim is for a paused job, so two could each wait for the other's memory.
  if (has(&Condition::is_paused)) {
    const bool is_awaited = !asker.is_claim_ && now < last_unforsaken_ + kPatienceWithPaused;
    return is_awaited ? Standing::kKeeps : Standing::kStuck;
  }
  if (eviction_ || now < spared_until_) return Standing::kKeeps;
  // A job of lower rank would otherwise come between every two requests of a server.
  if (idle_time(now) >= (outranks(asker) ? slice() : std::min(grace_, slice())))
    return Standing::kIdle;
  const bool yields = waiting_since_
                          ? !is_ahead_of_asker
                          : asker.outranks(*this) || (!outranks(asker) && !is_in_slice(now));
  return yields ? Standing::kYields : Standing::kKeeps;
}

// Only a process's own threads can free its memory, so one that is stopped has to run for a moment.
void Sharer::continue_stopped() {
  for (const auto& tenant : tenants_) {
    const ProcessId id = tenant->process();
    if (status_or_blank(id.pid).state != 'T' || is_frozen(id.pid)) continue;
    continued_.push_back(id);
    send_signal(id, SIGCONT);
  }
}

void Sharer::evict(std::optional<BytesByGpu> bytes, bool only_if_idle, Clock::time_point now) {
  continue_stopped();
  was_taken_for_idle_ = only_if_idle && continued_.empty();
  eviction_.emplace(tenants_,
                    Eviction::Terms{.bytes = std::move(bytes),
                                    .only_if_idle = was_taken_for_idle_,
                                    .earlier_tries = std::min(declines_, kStuckAt - 1)},
                    now);
}

void Sharer::end_eviction(Clock::time_point now) {
  outcome_ = eviction_->state();
  eviction_.reset();
  for (const ProcessId& id : std::exchange(continued_, {})) send_signal(id, SIGSTOP);
  if (outcome_ == Eviction::State::kDone) {
    declines_ = 0;
    slice_start_ = {};
    return;
  }
  const bool is_newly_in_the_way = waiting_since_ && !std::exchange(is_in_the_way_, true);
  const bool has_excuse = is_newly_in_the_way || has(&Condition::is_paused) ||
                          (was_taken_for_idle_ && has(&Condition::is_busy));
  declines_ = outcome_ == Eviction::State::kFailed ? kStuckAt : declines_ + (has_excuse ? 0 : 1);
  spared_until_ = now + (declines_ >= kStuckAt ? kRestWhenStuck : kRestAfterDecline);
}

void Sharer::review_idleness() {
  grace_ = waiting_since_ ? std::min(4 * grace_, slice()) : std::max(grace_ / 4, kShortestGrace);
}

}  // namespace ckpt
