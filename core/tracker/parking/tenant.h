#pragma once

#include "core/agent/thread.h"
#include "core/tracker/hooks/call.h"
#include "core/tracker/parking/reporter.h"
#include "core/tracker/session/work_watch.h"

namespace ckpt::tracker {

/// The thread that parks the process and wakes it, on the orders of protocol.h. Under `--share` it
/// starts with the first tracked memory, and keeps in touch with an arbiter. Otherwise it starts
/// with the first command that calls it. It leaves the GPUs alone during a session or a pause.
///
/// All that is needed to wake is in the process, and no order leaves the gate closed. So whoever
/// gives the orders may die at any moment. Without an arbiter it wakes when there is room.
class Tenant {
 public:
  explicit Tenant(Tracker& tracker) : tracker_(tracker), work_(tracker) {}

  /// Gives a ckpt command its end of a socket for orders.
  Failure take_commander(Descriptor& theirs);

 private:
  friend class Change;
  friend class RoomRequest;
  using Master = Reporter::Master;
  using Answer = parking::Answer;
  using Time = std::chrono::nanoseconds;
  enum Verdict : std::uint32_t { kNone, kAsked, kPending, kGranted, kRefused };

  bool start();
  void ring() const;
  void run();
  void keep_in_touch();
  void take_orders(Master master);
  Answer obey(Master master, const parking::Order& order);
  void look_after_itself();

  /// Locked if the tenant may use the GPUs.
  std::unique_lock<std::mutex> take_gpus();
  void watch_work();
  void measure();
  void count_unmovable();
  bool has_unmovable() const;
  Answer settle(const parking::Order& order);
  Answer park(Master master, const parking::Order& order);
  Failure load_kernels(std::chrono::milliseconds patience);
  bool finish_work(std::chrono::milliseconds patience);
  Answer grant(Master master, const parking::Order& order);
  Failure wake(int socket);
  void reopen();
  void give_verdict(Verdict verdict);

  parking::Want want() const;
  void count_bytes(parking::Condition& condition) const;
  void report();

  Tracker& tracker_;
  Reporter reporter_;
  WorkWatch work_;
  std::mutex start_mutex_;
  agent::Thread thread_;
  Descriptor bell_{-1};
  std::atomic<int> new_commander_ = -1;

  std::atomic<std::uint32_t> changes_ = 0;
  std::array<std::atomic<std::uint64_t>, kGpusMax> unmovable_bytes_{};
  std::array<parking::Uuid, kGpusMax> uuids_{};
  std::array<std::uint64_t, kGpusMax> free_bytes_{};
  bool is_measured_ = false;  // for the next report

  bool is_paused_ = false;
  bool is_busy_ = true;
  Time last_use_{};
  bool is_held_ = false;
  bool is_released_ = false;
  bool is_stranded_ = false;
  unsigned failed_wakes_ = 0;
  Time next_wake_{};
  std::uint64_t wakes_ = 0;
  Time wake_time_{};

  Time arbiter_seen_{};
  Time next_arbiter_start_{};

  // The one call that waits for room. Its thread writes the first three, and then `verdict_`.
  std::mutex asker_mutex_;
  Shortage shortage_;
  std::uint64_t askers_free_bytes_ = 0;
  unsigned round_ = 0;
  std::atomic<Verdict> verdict_ = kNone;
  std::uint64_t wanted_bytes_ = 0;
  /// The order that is under way until that call has been tried again.
  std::optional<std::pair<std::uint32_t, Time>> open_grant_;
};

/// Asks the arbiter for GPU memory, for a call of the job's. One thread does at a time.
class RoomRequest {
 public:
  RoomRequest(Tenant& tenant, Shortage shortage);
  RoomRequest(const RoomRequest&) = delete;
  RoomRequest& operator=(const RoomRequest&) = delete;
  ~RoomRequest();

  /// Waits until other jobs have made room, and the call is worth another try. False if they
  /// cannot.
  bool ask();

 private:
  Tenant& tenant_;
  const std::lock_guard<std::mutex> alone_;
  Shortage shortage_;
  unsigned rounds_ = 0;
};

}  // namespace ckpt::tracker
