#pragma once

#include <list>

#include "core/policy/arbiter/turn.h"

namespace ckpt {

/// Decides which of the jobs that share GPUs has their memory. It holds only the queue, and learns
/// the rest from the tenants' reports. It never waits and reads no clock. Use it from one thread.
class Arbiter {
 public:
  explicit Arbiter(Clock::time_point now);

  /// For a tenant or a claim, once its first report has come.
  void admit(std::shared_ptr<TenantLink> tenant, Clock::time_point now);
  /// Call after taking reports, and every few milliseconds while it has work.
  void advance(Clock::time_point now);
  bool has_work() const;
  bool has_turns() const { return !turns_.empty(); }

  /// The answer to the question that `asker` has last reported.
  parking::Neighbours neighbours_of(const TenantLink& asker, Clock::time_point now) const;

 private:
  using Queue = std::vector<std::shared_ptr<Sharer>>;

  Queue queue(Clock::time_point now) const;
  void start_turns(Clock::time_point now);
  Turn::Surroundings surroundings_of(const Sharer& asker, Clock::time_point now) const;
  bool has_turn(const Sharer& job) const;

  Queue jobs_;
  std::list<Turn> turns_;
  std::uint64_t comings_and_goings_ = 0;
  Clock::time_point unknown_until_;
};

}  // namespace ckpt
