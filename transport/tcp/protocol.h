#pragma once

#include <array>
#include <optional>

#include "core/store/peer.h"

// What two peers say to each other. See docs/protocol.md.
namespace ckpt {

/// Peers talk only if they have the same. Raise it with any change to what they say.
inline constexpr std::uint16_t kProtocolVersion = 2;
inline constexpr std::size_t kHeadBytesMax = kMiB;
inline constexpr std::size_t kBodyBytesMax = kManifestBytesMax;
/// Lists of hashes and indexes travel in parts of this size.
inline constexpr std::size_t kPartBytes = 2 * kMiB;

/// The first bytes in each direction, before any TLS.
struct Greeting {
  std::array<char, 4> magic = {'c', 'k', 'p', 't'};
  std::uint16_t version = kProtocolVersion;
  std::uint16_t encrypted = 1;
};

/// A frame is this, a head of JSON, and a body.
struct FrameHeader {
  static constexpr std::uint32_t kMagic = 0x31464b43;  // "CKF1"

  std::uint32_t magic = kMagic;
  std::uint32_t head_bytes = 0;  ///< 0 in a frame that only says that the server is still at work.
  std::uint64_t body_bytes = 0;
  std::uint64_t content_check = 0;  ///< 0 under TLS, which has its own.
  std::uint64_t header_check = 0;
};
static_assert(sizeof(Greeting) == 8 && sizeof(FrameHeader) == 32);

FrameHeader make_frame_header(Bytes head, Bytes body, bool encrypted);
/// Whether it is intact and within the limits.
bool is_valid(const FrameHeader& header);
std::uint64_t content_check(Bytes head, Bytes body);

enum class Verb {
  kExamine,
  kBegin,
  kKnown,
  kReuse,
  kPut,
  kPutIndex,
  kCommit,
  kDiscard,
  kOpen,
  kGetIndex,
  kGet,
  kCheck,
  kPrepare,
  kDecide,
  kForget,
  kList,
  kRemove,
  kSweep,
  kFill,
  kReadNote,
  kSwapNote
};
std::string_view to_string(Verb verb);

/// Each verb uses only some of the fields, and so does its reply.
struct Request {
  Verb verb = Verb::kExamine;
  std::string name;
  std::string id;
  bool replace = false;
  bool unchecked = false;
  bool go = false;
  std::uint64_t offset = 0;
  Hash hash;
  std::uint32_t length = 0;
  RecordLocation location;
  Arrival arrival;
  std::uint64_t arriving_bytes = 0;
  std::uint64_t arriving_gpu_bytes = 0;
  std::string snapshot;  ///< The ID in its manifest.
  bool with_record = false;
  std::string version;  ///< Of a note.
};

struct Reply {
  std::uint32_t outcome = 0;  ///< 0, or an Outcome with its message and remedy.
  std::string message;
  std::string remedy;
  std::vector<Blocker> blockers;
  std::uint64_t bytes = 0;
  bool in_memory = false;
  RecordLocation location;
  Decision decision;
  bool filled = false;
  ErrorId error_id = ErrorId::kOther;
  std::string version;  ///< Of a note; empty if there is none.
  bool is_swapped = false;
};

std::string to_head(const Request& request);
std::string to_head(const Reply& reply);
/// Nothing for a head that is malformed, or has an unknown verb.
std::optional<Request> parse_request(std::string_view head);
std::optional<Reply> parse_reply(std::string_view head);

/// One line of the answer to kList.
std::string to_line(const Listing& listing);
std::optional<Listing> parse_listing(std::string_view line);

}  // namespace ckpt
