#pragma once

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <ctime>

#include "core/agent/handover.h"
#include "core/format/limits.h"

// How ckpt talks to an agent of its own protocol version: requests, and the ring.
namespace ckpt::agent {

/// Raise this with any change to this file.
inline constexpr std::uint32_t kProtocol = 1;

/// `void(Request*)`, called on the driver's thread.
inline constexpr const char* kEntrySymbol = "ckpt_agent_serve";
/// A `Descriptors`.
inline constexpr const char* kDescriptorsSymbol = "ckpt_agent_descriptors";

enum class Command : std::uint32_t {
  kAdopt,       ///< Retire `predecessor`, and take over its images.
  kArmRing,     ///< Create the ring, and divert the driver's copies through it.
  kArmRam,      ///< Speed up the driver's copies to and from an image in the job's memory.
  kDisarm,      ///< Give up the ring and the helper threads.
  kFreeMemory,  ///< Give up a kept buffer too, and wait until all freeing is done.
};

struct Request {
  Command command = Command::kDisarm;
  bool capture = false;      ///< A Checkpoint follows, as opposed to a Restore.
  bool keep_buffer = false;  ///< kArmRam with `capture`: keep the image's memory after the Restore.
  std::uint32_t helpers = 0;
  cpu_set_t helper_cpus{};  ///< Empty: anywhere.
  std::array<char, 16> snapshot_id{};
  std::uint64_t predecessor = 0;   ///< The address of its Handover.
  std::int32_t error_number = -1;  ///< The answer: 0, or an errno.
};

/// Descriptors of the job while a ring is armed. Because they are the job's, they outlive ckpt.
struct Descriptors {
  std::int32_t ring = -1;
  std::int32_t rescue = -1;  ///< An empty memfd, for records that their sink could not take.
};

/// Lets a thread of one process sleep until the other has changed something. Waits are bounded, so
/// that neither side depends on the other's being alive or honest.
class Doorbell {
 public:
  void ring() {
    ++rings_;
    if (sleepers_ != 0) ::syscall(SYS_futex, &rings_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  /// Returns `ready()`, after up to 10 ms of waiting for it.
  template <typename Ready>
  bool wait(Ready ready) {
    if (ready()) return true;
    ++sleepers_;
    const std::uint32_t seen = rings_;
    const timespec limit{0, 10'000'000};
    if (!ready()) ::syscall(SYS_futex, &rings_, FUTEX_WAIT, seen, &limit, nullptr, 0);
    --sleepers_;
    return ready();
  }

 private:
  std::atomic<std::uint32_t> rings_ = 0;
  std::atomic<std::uint32_t> sleepers_ = 0;
};

/// The header of the shared memory through which chunks pass; the slots' bytes follow it. Chunk
/// number n, counted from 0 in each direction, uses slot n % kSlots.
struct Ring {
  static constexpr std::size_t kSlots = 64;
  static constexpr std::size_t kHeaderBytes = 16 * kKiB;
  static constexpr std::size_t kBytes = kHeaderBytes + kSlots * kChunkBytesMax;

  struct Captured {
    std::atomic<std::uint64_t> offset;
    std::atomic<std::uint64_t> length;
  };

  /// A range of the image, which starts `skip` bytes into its slot. Whatever was offered is true,
  /// so the agent may use or drop any offer.
  struct alignas(64) Offer {
    std::atomic<std::uint64_t> ready;  ///< Its number plus one, once the rest is valid.
    std::atomic<std::uint64_t> offset;
    std::atomic<std::uint32_t> length;
    std::atomic<std::uint32_t> skip;
    std::atomic<std::uint32_t> zeros;
  };

  /// ckpt clears this once every captured chunk is safe elsewhere, before it offers any.
  std::atomic<std::uint32_t> capturing;

  // Written by the agent.
  alignas(64) std::atomic<std::uint64_t> published;  ///< Chunks captured.
  std::atomic<std::uint64_t> consumed;               ///< Offers it is done with.
  std::atomic<std::uint64_t> wanted;                 ///< The offset it needs next.
  std::atomic<std::uint64_t> rewinds;  ///< Counts the times that `wanted` lay behind the offers.
  Doorbell to_ckpt;
  std::array<Captured, kSlots> captured;

  // Written by ckpt.
  alignas(64) std::atomic<std::uint64_t> released;  ///< Captured chunks that are safe elsewhere.
  Doorbell to_agent;
  std::array<Offer, kSlots> offers;

  std::byte* slot(std::uint64_t number) {
    return reinterpret_cast<std::byte*>(this) + kHeaderBytes + number % kSlots * kChunkBytesMax;
  }
};
static_assert(sizeof(Ring) <= Ring::kHeaderBytes);

}  // namespace ckpt::agent
