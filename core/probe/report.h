#pragma once

#include <sys/prctl.h>

#include <array>
#include <cstdint>

// The probe is a plugin for CRIU's dump. Some of a thread's state shows only to the thread itself
// or to its tracer, and CRIU is that tracer while the job is frozen.
namespace ckpt::probe {

/// In CRIU's working directory: for each thread in turn, a Thread, its `register_bytes`, and its
/// `bound_areas`.
inline constexpr const char* kReportName = "threads.report";

/// Beside it, and not empty if some area may be sealed, or locked page by page.
inline constexpr const char* kAreaFlagsHintName = "area-flags.hint";

/// The XSAVE features up to PKRU. CRIU loses any later one, such as AMX's tiles.
inline constexpr std::uint64_t kFeaturesThatCriuKeeps = (1U << 10U) - 1;
inline constexpr unsigned kTileData = 18;  ///< The feature that a process must ask for.
inline constexpr std::size_t kFeaturesInUseAt = 512;
inline constexpr std::size_t kRegisterBytesMax = 16384;

inline constexpr unsigned kProtectionKeysMax = 16;
inline constexpr std::uint64_t kPageBytes = 4096;
inline constexpr std::size_t kNodesMax = 1024;
using NodeMask = std::array<std::uint64_t, kNodesMax / 64>;

/// An area with a NUMA policy of its own.
struct BoundArea {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  std::int64_t policy = 0;
  NodeMask nodes{};
};

/// Whatever the kernel lacks, or the thread cannot be asked, stays as it is here.
struct Thread {
  std::int32_t id = 0;  ///< As CRIU knows it.
  std::int32_t memory_policy = 0;
  NodeMask memory_nodes{};
  std::int32_t store_bypass = 0;  ///< PR_SPEC_DISABLE or PR_SPEC_FORCE_DISABLE, like the next.
  std::int32_t indirect_branch = 0;
  std::int32_t memory_error_rule = PR_MCE_KILL_DEFAULT;
  std::uint32_t traps_cycle_counter = 0;
  std::uint32_t has_keys = 0;
  std::uint32_t has_landlock = 0;
  /// Its XSAVE area, if that has a feature which CRIU loses.
  std::uint32_t register_bytes = 0;

  // These are of the whole process, and only its main thread has them.
  std::uint64_t permitted_features = 0;
  std::int32_t write_execute_rule = 0;
  std::int32_t merges_pages = 0;
  std::int32_t future_locks = 0;
  std::int32_t protection_keys = 0;
  std::uint32_t bound_areas = 0;
};

// What older headers lack.
inline constexpr int kGetPermittedFeatures = 0x1022;  // ARCH_GET_XCOMP_PERM
inline constexpr int kPermitFeature = 0x1023;         // ARCH_REQ_XCOMP_PERM
inline constexpr int kSetWriteExecuteRule = 65;       // PR_SET_MDWE
inline constexpr int kGetWriteExecuteRule = 66;
inline constexpr int kSetPageMerging = 67;  // PR_SET_MEMORY_MERGE
inline constexpr int kGetPageMerging = 68;

}  // namespace ckpt::probe
