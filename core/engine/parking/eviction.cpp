#include "core/engine/parking/eviction.h"

#include <algorithm>

#include "core/os/host.h"

namespace ckpt {
namespace {

using parking::Answer;
using parking::Order;

constexpr Duration kFirstParkPatience(250);
constexpr unsigned kPatienceStepsMax = 4;
// For loading the kernels and hashing, on a host that is busy.
constexpr Duration kTimeToAnswer = std::chrono::seconds(5);

// At worst, to a slow disk.
Duration time_to_move(std::uint64_t bytes) {
  return std::chrono::seconds(20 + bytes / (50 * kMiB));
}

}  // namespace

Eviction::Eviction(Tenants tenants, Terms terms, Clock::time_point now)
    : tenants_(std::move(tenants)),
      terms_(std::move(terms)),
      patience_(kFirstParkPatience * (1U << 2 * std::min(terms_.earlier_tries, kPatienceStepsMax))),
      is_polled_(tenants_.size()),
      deadline_(now + Settling::kPatienceFactor * patience_) {
  if (!terms_.only_if_idle && Settling::is_needed(tenants_.size(), terms_.earlier_tries)) {
    settling_.emplace(tenants_.size(), now);
    settle(now);
  } else {
    order_parks(now);
  }
}

void Eviction::settle(Clock::time_point now) {
  for (std::size_t i = 0; i < tenants_.size(); ++i) {
    if (!is_polled_[i] || !tenants_[i]->has_finished()) continue;
    settling_->end_poll(i, tenants_[i]->answer() == Answer::kDone, now);
    is_polled_[i] = false;
  }
  if (settling_->is_over() || now > deadline_) {
    settling_.reset();
    return order_parks(now);
  }
  for (std::size_t i = 0; i < tenants_.size(); ++i) {
    if (is_polled_[i]) continue;
    is_polled_[i] = true;
    tenants_[i]->send(
        {.kind = Order::Kind::kSettle, .step = settling_->begin_poll(i, now) ? 1U : 0U});
  }
}

// Half, since the job and its neighbours may grow, and pinned memory is never reclaimed.
std::uint64_t Eviction::ram_for(const TenantLink& tenant) const {
  const pid_t pid = tenant.process().pid;
  const std::uint64_t allowed = tenant.report().terms.host_bytes;
  // Nothing here tells the memory limit of a process in another container.
  if (pid == 0) return allowed == UINT64_MAX ? 0 : allowed / tenants_.size();
  return std::min(allowed / tenants_.size(),
                  (spare_memory(pid) / tenants_.size() + tenant.condition().ram_bytes) / 2);
}

void Eviction::order_parks(Clock::time_point now) {
  std::uint64_t total = 0;
  for (const auto& tenant : tenants_) {
    Order order{.kind = Order::Kind::kPark,
                .only_if_idle = terms_.only_if_idle ? 1U : 0U,
                .holds = terms_.holds ? 1U : 0U,
                .milliseconds = static_cast<std::uint64_t>(patience_.count()),
                .ram_bytes = ram_for(*tenant)};
    order.bytes.fill(UINT64_MAX);
    for (std::size_t gpu = 0; gpu < order.bytes.size(); ++gpu) {
      const parking::GpuShare& share = tenant->condition().gpus.at(gpu);
      if (terms_.bytes) {
        std::uint64_t& left = (*terms_.bytes)[share.uuid];
        order.bytes.at(gpu) = std::min(left, share.movable_bytes);
        left -= order.bytes.at(gpu);
      }
      total += std::min(order.bytes.at(gpu), share.movable_bytes);
    }
    tenant->send(order);
  }
  // A tenant waits for the job's work, for its calls, and for its work again.
  deadline_ = now + 3 * patience_ + kTimeToAnswer;
  time_to_leave_ = time_to_move(total);
}

Eviction::State Eviction::advance(Clock::time_point now) {
  if (is_over()) return state_;
  if (settling_) {
    settle(now);
    return state_;
  }
  const auto count = [&](std::optional<Answer> answer) {
    return static_cast<std::size_t>(
        std::ranges::count_if(tenants_, [&](const auto& one) { return one->answer() == answer; }));
  };
  if (count({}) + count(Answer::kUnderWay) == 0) {
    state_ = count(Answer::kDone) == tenants_.size() ? State::kDone
             : count(Answer::kFailed) > 0            ? State::kFailed
                                                     : State::kDeclined;
  } else if (now > deadline_ + (count({}) == 0 ? time_to_leave_ : Duration(0))) {
    state_ = State::kDeclined;
  } else if (count(Answer::kDone) + count(Answer::kUnderWay) == tenants_.size()) {
    state_ = State::kLeaving;
  }
  return state_;
}

}  // namespace ckpt
