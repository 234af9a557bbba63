#pragma once

#include <functional>

#include "core/policy/arbiter/levy.h"

namespace ckpt {

/// One try at getting a job what it waits for: it measures, others are parked, and it wakes or
/// repeats its call. No other turn is on its GPUs meanwhile. It never waits, and gives up on a
/// tenant that does not answer.
class Turn {
 public:
  /// What the turn needs to know of the others, once the job has measured.
  struct Surroundings {
    std::vector<Neighbour> neighbours;
    bool is_passing = false;  ///< An earlier job waits for one of its GPUs.
    bool is_known = false;    ///< Every job has reported, and none is just ending.
  };

  Turn(std::shared_ptr<Sharer> asker, Clock::time_point now);

  const Sharer& asker() const { return *asker_; }
  const std::set<parking::Uuid>& gpus() const { return gpus_; }
  /// False once it is over.
  bool advance(const std::function<Surroundings()>& look_around, Clock::time_point now);

 private:
  enum class Stage { kMeasuring, kEvicting, kGranting };

  void order_all(const parking::Order& order) const;
  bool has_answers() const;
  bool decide(Surroundings surroundings, Clock::time_point now);
  void refuse_on(const parking::Uuid& gpu, bool has_waited_long) const;
  bool await_victims(Clock::time_point now);
  void finish(Clock::time_point now);

  const std::shared_ptr<Sharer> asker_;
  const Tenants tenants_;  // without those that join later
  const std::set<parking::Uuid> gpus_;
  Stage stage_ = Stage::kMeasuring;
  Clock::time_point start_;
  Clock::time_point deadline_;
  Levy levy_;
  std::uint64_t parked_bytes_ = 0;
  bool is_passing_ = false;
  bool is_waking_ = false;
};

}  // namespace ckpt
