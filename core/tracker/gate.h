#pragma once

#include <sys/types.h>

#include <atomic>
#include <chrono>
#include <map>
#include <mutex>

#include "core/tracker/ration.h"

namespace ckpt::tracker {

/// Every call of the job's to the driver passes this, so that it can be kept from making any.
class Gate {
 public:
  /// A capture begins only by leave of the ration too.
  enum class Traffic { kOther, kLaunch, kNewCapture };

  /// One call under way. Waits while the gate is closed. Calls within it pass freely.
  class Passage {
   public:
    // A call counts itself before it looks, and close() looks after it has closed: one sees the
    // other.
    Passage(Gate& gate, Traffic traffic)
        : gate_(gate), is_rationed_(depth_ == 0 && traffic != Traffic::kOther) {
      if (depth_++ > 0) return;
      if (is_rationed_) gate.ration_.enter();
      ++gate.calls_;
      if (gate.state_ != kOpen) [[unlikely]]
        gate.wait_until_open_to(traffic);
    }
    Passage(const Passage&) = delete;
    Passage& operator=(const Passage&) = delete;
    ~Passage() {
      if (is_rationed_) gate_.ration_.leave();
      if (--depth_ == 0) --gate_.calls_;
    }

   private:
    Gate& gate_;
    const bool is_rationed_;
  };

  /// For the tracker's own threads, in case the driver calls itself by way of the gate.
  static void exempt_this_thread() { depth_ = 1; }

  /// Waits until no graph is being captured and no call is under way. Those may be waiting for a
  /// call that the gate holds up, so after `patience` it opens again and returns false. It also
  /// does when the socket `client` hangs up. Either way, and with open(), the ration ends.
  bool close(std::chrono::milliseconds patience, int client);
  void open();
  Ration& ration() { return ration_; }

  /// Held to change the captures, and to do what would invalidate one that began meanwhile.
  std::mutex& captures_mutex() { return captures_mutex_; }
  /// The caller of these three holds captures_mutex().
  void begin_capture(void* stream, void* context);
  void end_capture(void* stream);
  void forget_captures(void* context);
  bool has_captures() const { return capture_count_ != 0; }

 private:
  enum State : std::uint32_t { kOpen, kNoNewCaptures, kClosed };

  void set(State state);
  /// The caller is counted in `calls_`, before and after.
  void wait_until_open_to(Traffic traffic);

  [[gnu::tls_model("initial-exec")]] static constinit inline thread_local unsigned depth_ = 0;
  // Every launch touches these three, so they lie together.
  std::atomic<State> state_ = kOpen;
  std::atomic<std::uint32_t> calls_ = 0;
  Ration ration_{capture_count_};
  std::mutex captures_mutex_;
  std::map<std::pair<void*, pid_t>, void*> captures_;  // their contexts, by stream
  std::atomic<std::size_t> capture_count_ = 0;
};

}  // namespace ckpt::tracker
