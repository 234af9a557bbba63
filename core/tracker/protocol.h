#pragma once

#include <sched.h>

#include <array>
#include <cstdint>

#include "core/codec/gpu/kernel_calls.h"
#include "core/format/record.h"

// How ckpt talks to a tracker. A tracker travels inside snapshots, so every later release must
// speak each protocol that was released: add commands and fields at the end, and change none.
namespace ckpt::tracker {

inline constexpr std::uint32_t kProtocol = 1;

inline constexpr const char* kLibraryName = "libckpt_tracker.so";
/// A Status.
inline constexpr const char* kStatusSymbol = "ckpt_tracker_status";
/// `void(std::int32_t* socket)`, called on the driver's thread. It starts a thread that serves one
/// session, and answers with the job's number for ckpt's end of its socket, or minus an errno.
inline constexpr const char* kEntrySymbol = "ckpt_tracker_connect";

inline constexpr std::size_t kGpusMax = 32;
inline constexpr std::size_t kDescriptorsMax = 64;
inline constexpr std::size_t kPartnersMax = 1024;
inline constexpr std::size_t kBlockChunksMax = 128;

/// Where the bytes of the tracked memory are, as of the last command.
enum class Place : std::uint32_t {
  kOnGpu,
  kInRam,  ///< In the job's own memory.
  kInStore,
  kHeld,  ///< In the old GPU memory, which descriptors keep alive; after a restore, in the store.
};

struct GpuStatus {
  std::array<std::uint8_t, 16> uuid{};
  std::uint64_t tracked_bytes = 0;
  std::uint64_t absent_bytes = 0;   ///< The part of those that has no GPU memory now.
  std::uint64_t reserve_bytes = 0;  ///< Besides those, set aside until kPrepare.
  std::uint64_t free_bytes = 0;     ///< These two are as of kSurvey.
  std::uint64_t total_bytes = 0;
};

/// What a process can have that could not be brought back.
enum class Obstacle : std::uint32_t {
  kFabricHandle,
  kMulticast,
  kDmaBuffer,
  kDriversHostMemory,  ///< From cuMemCreate, and not made by the tracker.
  kDriversImport,      ///< Another process's memory or event, and not by way of a tracker.
  // Managed memory that is the driver's own, by the reason.
  kManagedLeftAlone,
  kManagedWithoutRam,
  kManagedTooOften,
  kManagedUnpinned,
};
inline constexpr std::size_t kObstaclesMax = 12;

/// Whether ckpt may have a context of its own on the process's GPUs.
enum class Welcome : std::uint32_t {
  kNever,  ///< The tracker is older than this field, and would not wait for it to leave.
  kYes,
  kOutstayed,  ///< The process is out of GPU memory, and waits.
};

/// See preemption.h.
enum class PreemptionState : std::uint32_t {
  kUnreported,  ///< The tracker is older than this field.
  kSettled,     ///< The process can be preempted, or was let run after the repair had failed.
  kLost,
};

/// A process that has GPU memory of this one's open, or the other way round.
struct Partner {
  std::uint64_t id = 0;  ///< Its Status::id. 0 in an unused entry.
  std::int32_t pid = 0;  ///< As this process knew it when they met.
  std::uint32_t is_lender = 0;
};

struct Status {
  static constexpr std::uint64_t kMagic = 0x4b43415254504b43;  // "CKPTRACK"

  std::uint64_t magic = kMagic;
  std::uint32_t protocol = kProtocol;
  std::uint32_t is_paused = 0;    ///< The job's CUDA calls wait for kResume.
  std::uint32_t has_ungated = 0;  ///< The job has a way to the driver that a pause would not close.
  std::uint32_t is_busy = 0;      ///< A session is under way.
  Place place = Place::kOnGpu;
  std::array<char, 16> snapshot_id{};  ///< Of the snapshot that has the bytes.
  std::uint64_t chunk_count = 0;
  std::uint64_t ram_bytes = 0;
  std::array<GpuStatus, kGpusMax> gpus{};  ///< By the job's numbers for them.
  std::uint64_t id = 0;                    ///< Random, and 0 until the process shares something.
  std::uint64_t partners = 0;              ///< The address of a table of Partner, and its length.
  std::uint32_t partner_count = 0;
  std::uint32_t detached_loans = 0;                      ///< Since kDetach.
  std::array<std::uint32_t, kObstaclesMax> obstacles{};  ///< How many of each.
  std::uint32_t has_visitor = 0;  ///< ckpt writes this, and the end of its session clears it.
  Welcome welcome = Welcome::kYes;
  PreemptionState preemption = PreemptionState::kSettled;
  std::uint32_t unrepairable_contexts = 0;  ///< Whose preemption could not be restored.

  std::uint64_t tracked_bytes() const {
    std::uint64_t total = 0;
    for (const GpuStatus& gpu : gpus) total += gpu.tracked_bytes;
    return total;
  }
  std::uint32_t& count_of(Obstacle kind) { return obstacles[static_cast<std::size_t>(kind)]; }
};

/// The entries of the two tables that kSurvey makes. The chunks are those of the allocations, in
/// order, and make up the process's stream.
struct AllocationInfo {
  std::uint32_t gpu = 0;
  std::uint32_t first_chunk = 0;
  std::uint32_t chunks = 0;
  std::uint32_t can_export = 0;
};

struct ChunkInfo {
  gpu::Digest digest{};
  std::uint32_t allocation = 0;
  std::uint32_t original = 0;  ///< The first chunk on the same GPU with these bytes.
};

/// A slot of the ring holds a record, page-aligned, so that storage can use it as it is.
inline constexpr std::size_t kSlotBytes = kRecordBytesMax;
inline constexpr std::size_t kPayloadOffset = sizeof(RecordHeader);
static_assert(gpu::kChunkBytes == kChunkBytesMax &&
              kPayloadOffset + gpu::kChunkBytes + sizeof(gpu::Plan) <= kSlotBytes);

enum class Command : std::uint32_t {
  kHello,  ///< Comes first. Waits until any earlier session is over. Moves the session to `cpus`.
  /// Gives up the reserve and loads the kernels, unless the GPU work that is under way takes more
  /// than `milliseconds`, or that is 0. The job still runs. After kSettle, its launches stay
  /// blocked.
  kPrepare,
  kPause,  ///< Blocks the job's CUDA calls and waits for those under way, for `milliseconds`.
  kResume,
  kSurvey,    ///< Lists and hashes what can be moved. The job's GPU work must have finished.
  kDescribe,  ///< Answers as the last kSurvey did.
  kOpenRing,  ///< Takes a descriptor of `count` slots, and pins them until the session ends.
  kEncode,    ///< `count` items, from their chunks into their slots.
  kSaveToRam,
  kExport,   ///< Answers with descriptors of the `count` allocations from `first`.
  kRelease,  ///< Frees the GPU memory, whose bytes are now at `place`.
  /// Takes descriptors from kExport, and moves their bytes into new memory. Of those in the mask
  /// `shadows` it keeps the old memory too, for kEncode, until the session ends.
  kTakeBack,
  kRecreate,     ///< Gives every allocation new memory, for kDecode.
  kDecode,       ///< `count` items. Only chunks that are their own original and not zeros need it.
  kLoadFromRam,  ///< As kRecreate and kDecode together.
  kVerify,       ///< Fills in the other chunks, and compares every hash. Then the place is kOnGpu.
  kFreeRam,
  /// Blocks the job's launches for a second, or until kPause or kResume, except for `count`,
  /// which is 0 or 1. Answers whether the GPUs have finished those before.
  kSettle,
  kDetach,     ///< Lets go of the memory that other processes have lent to this one.
  kNextLoans,  ///< Answers with some of one lender's loans that are detached.
  kLend,       ///< Answers with descriptors of the `count` allocations in `loans`.
  /// Takes those, for what kNextLoans would answer. Without any, gives up on a lender that has
  /// ended.
  kAttach,
  kRestorePreemption,  ///< After the driver's Restore: see preemption.h.
  /// While the job runs: as kSurvey, but of a copy of some chunks, from number `first` on. After
  /// that the session can only sample and encode.
  kSample,
  /// Times out unless the GPU work that is under way ends within `milliseconds`. The end of a
  /// session that has sampled waits for such work.
  kAwaitWork,
  /// Answers with a socket for the orders of parking/protocol.h, which work once the session has
  /// ended.
  kCallTenant,
  /// Takes a descriptor of GPU memory that has `count` chunks, and copies each to the chunk that
  /// `targets` names. Those must be on one GPU. It comes before kRecreate, which leaves them alone.
  kTakeChunks,
};

struct Item {
  std::uint32_t chunk = 0;
  std::uint32_t slot = 0;
  std::uint32_t payload_bytes = 0;
};
using Items = std::array<Item, gpu::kBatchChunksMax>;

/// Allocations, by their lender's handles.
using Loans = std::array<std::uint64_t, kDescriptorsMax>;

/// For each chunk of a block, one of the survey's, or kNoChunk.
using Targets = std::array<std::uint32_t, kBlockChunksMax>;
inline constexpr std::uint32_t kNoChunk = ~std::uint32_t{0};

struct Request {
  Command command = Command::kHello;
  std::uint32_t first = 0;
  std::uint32_t count = 0;
  std::uint32_t milliseconds = 0;
  std::uint64_t shadows = 0;
  std::uint32_t compress = 1;
  std::uint32_t keep_ram = 0;
  std::uint32_t rehash = 0;  ///< kRelease first checks that nothing has changed since kSurvey.
  Place place = Place::kOnGpu;
  std::uint32_t threads = 1;
  cpu_set_t cpus{};  ///< For those threads. Empty: anywhere.
  std::array<char, 16> snapshot_id{};
  Items items{};
  Loans loans{};
  Targets targets{};
};

/// Besides the driver's codes, which are positive.
inline constexpr std::int32_t kBadRequest = -1;
inline constexpr std::int32_t kTimedOut = -2;
inline constexpr std::int32_t kWrongBytes = -3;  ///< Reply::chunk says where.
inline constexpr std::int32_t kNoHostResources = -4;
inline constexpr std::int32_t kWrongKernels = -5;
inline constexpr std::int32_t kLenderLives = -6;
inline constexpr std::int32_t kLoanWithoutContext = -7;
inline constexpr std::int32_t kCannotPreempt = -8;

struct Reply {
  std::int32_t code = 0;
  std::array<char, 44> call{};  ///< What failed.
  std::int32_t thread = 0;      ///< The session's, as the job's PID namespace knows it.
  std::uint32_t chunk = 0;
  std::uint64_t allocations = 0;  ///< The addresses of the tables, and their lengths.
  std::uint64_t chunks = 0;
  std::uint32_t allocation_count = 0;
  std::uint32_t chunk_count = 0;
  Items items{};  ///< For kEncode, with their sizes.
  std::uint32_t is_settled = 0;
  std::uint32_t loan_count = 0;
  std::uint64_t lender = 0;
  Loans loans{};
};

}  // namespace ckpt::tracker
