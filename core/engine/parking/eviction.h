#pragma once

#include <memory>

#include "core/engine/device/settling.h"
#include "core/engine/parking/tenant_link.h"

namespace ckpt {

using Tenants = std::vector<std::shared_ptr<TenantLink>>;

/// One try at parking the processes of a job together. It never waits: the caller takes the
/// tenants' reports, and then calls advance(). Giving up at any moment leaves each of them able to
/// run.
class Eviction {
 public:
  struct Terms {
    /// To be freed at least, by all together. Without it, everything.
    std::optional<BytesByGpu> bytes;
    bool only_if_idle = false;
    bool holds = false;
    /// Each earlier try that was declined gives the job's work longer to finish.
    unsigned earlier_tries = 0;
  };
  enum class State {
    kStopping,
    kLeaving,  ///< The work of all has stopped, and their memory is becoming free.
    kDone,
    kDeclined,  ///< It may work another time. Some may be parked, as after a failure.
    kFailed,
  };

  Eviction(Tenants tenants, Terms terms, Clock::time_point now);

  State advance(Clock::time_point now);
  State state() const { return state_; }
  bool is_over() const { return state_ >= State::kDone; }

 private:
  void settle(Clock::time_point now);
  void order_parks(Clock::time_point now);
  std::uint64_t ram_for(const TenantLink& tenant) const;

  Tenants tenants_;
  Terms terms_;
  Duration patience_;
  std::optional<Settling> settling_;
  std::vector<bool> is_polled_;
  State state_ = State::kStopping;
  Clock::time_point deadline_;
  Duration time_to_leave_{};
};

}  // namespace ckpt
