#pragma once

#include <climits>

#include "core/tracker/protocol.h"

// How a process's tenant talks to whoever gives it orders: the arbiter, or a ckpt command. Each
// Report has the whole of its state, so an arbiter can start from nothing at any moment. A tenant
// travels inside snapshots, so every later release must speak each protocol that was released.
namespace ckpt::parking {

using tracker::kGpusMax;
using Uuid = std::array<std::uint8_t, 16>;

inline constexpr std::uint32_t kProtocol = 1;
/// A Condition. A tracker that cannot park lacks it.
inline constexpr const char* kConditionSymbol = "ckpt_tracker_condition";

/// A Home.
inline constexpr const char* kHomeSymbol = "ckpt_tracker_home";

/// Where a process finds its user's arbiter. Empty unless it shares. Its environment would not do,
/// since a program that sets its title writes over that.
using Home = std::array<char, PATH_MAX>;

/// What `ckpt run --share` tells the trackers of a job. The first five are decimal numbers.
namespace variable {
inline constexpr const char* kJob = "CKPT_SHARE_JOB";
inline constexpr const char* kPriority = "CKPT_SHARE_PRIORITY";
inline constexpr const char* kIdleMs = "CKPT_SHARE_IDLE_MS";
inline constexpr const char* kHostBytes = "CKPT_SHARE_HOST_BYTES";
inline constexpr const char* kSpill = "CKPT_SHARE_SPILL";
inline constexpr const char* kProgram = "CKPT_SHARE_PROGRAM";
/// Users may set these two: see Meeting.
inline constexpr const char* kHostSocket = "CKPT_ARBITER";
inline constexpr const char* kDirectory = "CKPT_SHARE_DIR";
/// Makes ckpt's program the arbiter of that directory.
inline constexpr const char* kArbiterOf = "CKPT_ARBITER_OF";
}  // namespace variable

/// The same for all the processes of a job.
struct Terms {
  std::uint64_t job = 0;            ///< 0 unless it shares its GPUs.
  std::uint64_t pid_namespace = 0;  ///< Tells a clone from its original.
  std::int64_t priority = 0;
  std::uint64_t idle_ms =
      0;  ///< It is to be parked after this long without work, unless that is 0.
  std::uint64_t host_bytes = UINT64_MAX;
};

struct GpuShare {
  Uuid uuid{};
  std::uint64_t movable_bytes = 0;  ///< On the GPU, and could be parked.
  std::uint64_t parked_bytes = 0;
  std::uint64_t wanted_bytes = 0;  ///< Besides those, for a call that has run out of memory.
  std::uint64_t free_bytes = 0;    ///< 0 unless it wants something, or is answering kMeasure.
};

enum class Want : std::uint32_t {
  kNothing,
  kWake,  ///< It waits for as long as that takes.
  kRoom,  ///< A call has run out of memory, and may be refused.
};

struct Condition {
  Want want = Want::kNothing;
  std::uint32_t is_parked = 0;  ///< Its next use of a GPU waits for a wake.
  std::uint32_t is_held = 0;    ///< And only kRelease lets it wake.
  std::uint32_t is_busy = 0;
  std::uint32_t is_changing = 0;  ///< The bytes below may not be what the GPU has.
  std::uint32_t is_paused = 0;    ///< A ckpt command has it, so it declines all orders.
  std::uint32_t has_command = 0;  ///< That command is still at work in it.
  std::uint32_t is_stranded = 0;  ///< It has been told kNoRoom.
  std::uint64_t idle_ms = 0;
  std::uint64_t slack_bytes = 0;  ///< Worth freeing besides, since the last try was not enough.
  std::uint64_t ram_bytes = 0;
  std::uint64_t spilled_bytes = 0;
  std::uint64_t wakes = 0;
  std::uint64_t wake_ns = 0;  ///< From each first call that waited, to the end of its wake.
  std::array<GpuShare, kGpusMax> gpus{};  ///< By the process's numbers for them.

  std::uint64_t total(std::uint64_t GpuShare::*which) const {
    std::uint64_t bytes = 0;
    for (const GpuShare& gpu : gpus) bytes += gpu.*which;
    return bytes;
  }
};

enum class Answer : std::uint32_t {
  kDone,
  kUnderWay,  ///< Another answer follows. For kPark: its work has stopped, and memory is leaving.
  kDeclined,  ///< It may work another time. For kSettle: its work has not finished.
  kFailed,
};

struct Report {
  enum class Kind : std::uint32_t {
    kTenant,
    kClaim,     ///< From a ckpt command that is about to put a job on a GPU. It is never parked.
    kExpect,    ///< The sender is about to become a job, so the arbiter stays while it lives.
    kQuestion,  ///< Gets Neighbours, for the first GPU of the condition.
    kList,      ///< Gets a Listed for each tenant that the sender may see, and then an empty one.
  };

  std::uint32_t protocol = kProtocol;
  Kind kind = Kind::kTenant;
  Terms terms;
  std::uint32_t order = 0;  ///< The number of the last one on this connection, and how it went.
  Answer answer = Answer::kDone;
  std::int32_t code = 0;  ///< With `call`, why the last park or wake has failed, if it has.
  std::array<char, 44> call{};
  Condition condition;
};

/// Besides the tracker's codes.
inline constexpr std::int32_t kCannotSpill = -100;
inline constexpr std::int32_t kUngated = -101;

/// Running out of GPU memory or of time may go otherwise at the next try.
constexpr bool is_lasting(std::int32_t code) {
  constexpr std::int32_t kDriversOutOfMemory = 2;
  return code != 0 && code != kDriversOutOfMemory && code != tracker::kTimedOut;
}

struct Order {
  enum class Kind : std::uint32_t {
    kMeasure,
    kSettle,  ///< As tracker::Command::kSettle.
    kPark,
    /// Wake, and try the call again. Unless `is_final`, others are still freeing the memory, so a
    /// wake waits for it until the next order.
    kGrant,
    kRefuse,   ///< The call is to fail.
    kRelease,  ///< Ends a hold, and wants a wake.
    kNoRoom,   ///< It could not wake even if all the others were parked.
    kWait,     ///< The arbiter lives, and is busy with others. This alone gets no answer.
  };

  Kind kind = Kind::kMeasure;
  std::uint32_t number = 0;
  std::uint32_t step = 0;
  std::uint32_t is_final = 0;
  std::uint32_t only_if_idle = 0;  ///< The rest are for kPark.
  std::uint32_t holds = 0;
  std::uint64_t milliseconds = 0;               ///< How long its work may take to finish.
  std::uint64_t ram_bytes = 0;                  ///< The most that it may then have in RAM.
  std::array<std::uint64_t, kGpusMax> bytes{};  ///< To be freed at least, if it has that much.
};

struct Neighbours {
  std::uint64_t others_bytes = 0;  ///< What other jobs could park.
  std::uint64_t own_bytes = 0;     ///< What the asker's job has parked.
  std::uint64_t version = 0;       ///< Changes with those. 0 while they are changing.
};

struct Listed {
  std::int64_t pid = 0;
  Condition condition;
};

}  // namespace ckpt::parking
