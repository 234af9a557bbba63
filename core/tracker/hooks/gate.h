#pragma once

#include <sys/types.h>

#include <atomic>
#include <chrono>
#include <map>
#include <mutex>

#include "core/tracker/hooks/launch_limit.h"

namespace ckpt::tracker {

/// Every call of the job's to the driver passes this, so that it can be kept from making any.
class Gate {
 public:
  /// The launch limit delays a new graph capture as it does a launch, because it lets every launch
  /// pass while a capture is under way. A quiet call needs none of the tracked memory, so it does
  /// not count as a use of the GPU, and passes while that memory is parked.
  enum class Traffic { kQuiet, kOther, kLaunch, kNewCapture };

  /// One call under way. Waits while the gate is closed. Calls within it pass freely.
  class Passage {
   public:
    // A call raises `calls_` and then reads `state_`. close() sets `state_` and then reads
    // `calls_`. So no call can pass a closed gate without close() waiting for it.
    Passage(Gate& gate, Traffic traffic)
        : gate_(gate), is_limited_(depth_ == 0 && traffic > Traffic::kOther) {
      if (depth_++ > 0) return;
      if (traffic != Traffic::kQuiet) gate.is_used_.store(true, std::memory_order_relaxed);
      if (is_limited_) gate.launch_limit_.enter();
      ++gate.calls_;
      if (gate.state_ != kOpen) [[unlikely]]
        gate.wait_until_open_to(traffic);
    }
    Passage(const Passage&) = delete;
    Passage& operator=(const Passage&) = delete;
    ~Passage() {
      if (is_limited_) gate_.launch_limit_.leave();
      if (--depth_ == 0) --gate_.calls_;
    }

   private:
    Gate& gate_;
    const bool is_limited_;
  };

  /// For the tracker's own threads, in case the driver calls itself by way of the gate.
  static void exempt_this_thread() { depth_ = 1; }
  static bool is_this_thread_within() { return depth_ > 0; }

  /// Waits until no graph is being captured and no call is under way. Those may be waiting for a
  /// call that the gate blocks, so after `patience` the gate opens again and this returns false.
  /// The same happens when the socket `client` hangs up. Both close() and open() lift the launch
  /// limit.
  bool close(std::chrono::milliseconds patience, int client);
  void open();
  LaunchLimit& launch_limit() { return launch_limit_; }

  /// Whether the gate, once it is open again, is to let only quiet calls pass. The first call that
  /// waits then adds to the eventfd `bell`. The gate must be closed.
  void set_parked(bool is_parked, int bell);
  bool is_parked() const { return is_parked_; }
  /// When the first call came that now waits for a wake, or 0.
  std::chrono::nanoseconds wanted_since() const { return std::chrono::nanoseconds(wanted_since_); }
  /// Whether a call that is not quiet has come since the last time.
  bool take_use() { return is_used_.exchange(false); }

  /// Guards the list of graph captures. Also lock it around a call that would invalidate a capture,
  /// so that none begins meanwhile.
  std::mutex& captures_mutex() { return captures_mutex_; }
  /// The caller of these three holds captures_mutex().
  void begin_capture(void* stream, void* context);
  void end_capture(void* stream);
  void forget_captures(void* context);
  bool has_captures() const { return capture_count_ != 0; }

 private:
  enum State : std::uint32_t { kOpen, kParked, kNoNewCaptures, kClosed };

  void set(State state);
  /// The caller is counted in `calls_`, before and after.
  void wait_until_open_to(Traffic traffic);

  [[gnu::tls_model("initial-exec")]] static constinit inline thread_local unsigned depth_ = 0;
  // Every launch touches these four, so they lie together.
  std::atomic<bool> is_used_ = false;
  std::atomic<State> state_ = kOpen;
  std::atomic<std::uint32_t> calls_ = 0;
  LaunchLimit launch_limit_{capture_count_};
  std::atomic<bool> is_parked_ = false;
  std::atomic<int> bell_ = -1;
  std::atomic<std::int64_t> wanted_since_ = 0;
  std::mutex captures_mutex_;
  std::map<std::pair<void*, pid_t>, void*> captures_;  // their contexts, by stream
  std::atomic<std::size_t> capture_count_ = 0;
};

}  // namespace ckpt::tracker
