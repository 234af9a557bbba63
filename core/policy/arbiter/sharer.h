#pragma once

#include <set>

#include "core/engine/parking/eviction.h"

namespace ckpt {

/// One job that shares its GPUs, or one command's claim: its processes, and what the arbiter
/// remembers of it. Nothing of that is needed to wake it.
class Sharer {
 public:
  /// Towards another that wants its memory.
  enum class Standing {
    kIdle,
    kYields,  ///< It is at work or waiting, but its time is up.
    kKeeps,   ///< For now.
    kStuck,   ///< It could not be parked, and counts as any other program would.
  };

  explicit Sharer(std::shared_ptr<TenantLink> first, Clock::time_point now);
  Sharer(const Sharer&) = delete;
  Sharer& operator=(const Sharer&) = delete;
  ~Sharer();

  bool is_job_of(const TenantLink& tenant) const;
  void add(std::shared_ptr<TenantLink> tenant) { tenants_.push_back(std::move(tenant)); }
  const Tenants& tenants() const { return tenants_; }
  /// Takes in what its tenants have reported, forgets those that have gone, and parks it if it has
  /// been idle for as long as it asked.
  void advance(Clock::time_point now);

  uid_t user() const { return user_; }
  bool is_claim() const { return is_claim_; }
  /// Only a claim outranks another user's job.
  bool outranks(const Sharer& other) const;
  BytesByGpu bytes(std::uint64_t parking::GpuShare::*which) const;
  /// Those on which it needs a turn to go on.
  std::set<parking::Uuid> needed_gpus() const;
  bool has(std::uint32_t parking::Condition::*quality) const;
  bool is_stopped() const;
  /// Some process of it is still on the GPU, and can allocate there.
  bool runs_on(const parking::Uuid& gpu) const;
  /// It could not be parked because it waits for memory itself, as within a graph's capture. So it
  /// has to get that first.
  bool is_in_the_way() const { return is_in_the_way_; }
  Clock::duration idle_time(Clock::time_point now) const;

  /// Its place in the queue, if it waits.
  std::optional<Clock::time_point> waiting_since() const { return waiting_since_; }
  /// Within its slice a job keeps its memory against its equals, and is first to get more.
  bool is_in_slice(Clock::time_point now) const { return now < slice_start_ + slice(); }
  /// How much has been parked for it within that slice.
  std::uint64_t taken_bytes(Clock::time_point now) const { return is_in_slice(now) ? taken_ : 0; }
  /// It has got its memory, after moves that took `cost`. One that has passed others in the queue
  /// gets no slice, so that it cannot keep them waiting.
  void note_grant(Clock::duration cost, std::uint64_t taken, bool has_passed,
                  Clock::time_point now);
  bool is_due(Clock::time_point now) const {
    return now >= next_try_ && !eviction_ && !is_silent();
  }
  void put_off(Clock::time_point until) { next_try_ = until; }
  /// Whether others have to wait behind it. For one that is not in a turn.
  bool holds_place() const { return !is_hopeless && !is_silent(); }

  Standing standing(const Sharer& asker, bool is_ahead_of_asker, Clock::time_point now) const;
  bool is_stuck(Clock::time_point now) const {
    return declines_ >= kStuckAt && (now < spared_until_ || is_silent());
  }
  /// Without `bytes`, all of it.
  void evict(std::optional<BytesByGpu> bytes, bool only_if_idle, Clock::time_point now);
  /// Of the last one.
  Eviction::State eviction_state() const { return eviction_ ? eviction_->state() : outcome_; }
  /// Call when it has been taken for idle. A turn does so at its end.
  void review_idleness();

  /// It cannot get what it waits for from other jobs, so it holds nobody up.
  bool is_hopeless = false;

 private:
  static constexpr unsigned kStuckAt = 3;

  /// Some order has had no answer.
  bool is_silent() const;
  Clock::duration slice() const;
  void continue_stopped();
  void end_eviction(Clock::time_point now);

  Tenants tenants_;
  const uid_t user_;
  const parking::Terms terms_;
  const bool is_claim_;

  std::optional<Clock::time_point> waiting_since_;
  Clock::time_point next_try_;
  Clock::time_point last_grant_;
  Clock::time_point slice_start_;
  Clock::duration swap_time_{};
  std::uint64_t taken_ = 0;
  Clock::duration grace_;

  std::optional<Eviction> eviction_;
  Eviction::State outcome_ = Eviction::State::kDone;
  bool was_taken_for_idle_ = false;
  std::vector<ProcessId> continued_;  // to be stopped again
  bool is_in_the_way_ = false;
  Clock::time_point last_unforsaken_;  // when it was not paused, or had a command at work
  unsigned declines_ = 0;
  Clock::time_point spared_until_;
};

}  // namespace ckpt
