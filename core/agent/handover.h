#pragma once

#include <array>
#include <cstdint>
#include <type_traits>

// The one part of the agent that never changes. An agent travels inside snapshots, so every later
// release must be able to read this block, retire its owner and take over.
namespace ckpt::agent {

inline constexpr const char* kFileNamePrefix = "ckpt-agent-";
inline constexpr const char* kHandoverSymbol = "ckpt_handover";

/// One of the mappings that the driver made for the GPU's state.
struct ImageRange {
  std::uint64_t address = 0;
  std::uint64_t bytes = 0;
  std::uint64_t stream_offset = 0;  ///< A process's images follow one another in one stream.
  std::uint64_t diverted = 0;       ///< 1: the mapping is PROT_NONE and its bytes are elsewhere.
};

enum class Activity : std::uint32_t { kIdle = 0, kArmed = 1, kRetired = 2 };

struct Handover {
  static constexpr std::uint64_t kMagic = 0x544e454741504b43;  // "CKPAGENT"
  static constexpr std::size_t kImagesMax = 16;

  std::uint64_t magic = kMagic;
  std::uint32_t version = 1;
  std::uint32_t protocol = 0;  ///< The version of everything else: see protocol.h.
  /// The address of `void()`, which unpatches the driver and sets kRetired, unless the agent is
  /// armed or copying. The images stay mapped.
  std::uint64_t retire = 0;
  Activity activity = Activity::kIdle;
  std::uint32_t copying = 0;           ///< The driver is within a diverted copy, perhaps waiting.
  std::array<char, 16> snapshot_id{};  ///< The id of the snapshot that has the diverted bytes.
  std::uint64_t chunk_count = 0;
  std::uint64_t kept_bytes = 0;     ///< RAM kept for the next image; `retire` frees it.
  std::uint32_t driver_thread = 0;  ///< As the job's PID namespace sees it.
  std::uint32_t image_count = 0;
  std::array<ImageRange, kImagesMax> images{};
};
static_assert(sizeof(Handover) == 584 && std::has_unique_object_representations_v<Handover>);

}  // namespace ckpt::agent
