#pragma once

#include <array>
#include <optional>

#include "core/store/peer.h"

// What two peers say to each other. docs/protocol.md gives the order, and the security model.
//
// Each side sends a Greeting, and hangs up if the other's differs. The TLS handshake follows, and
// after it only frames. The key's identity there is "ckpt 2 " and then the first 16 hex digits of
// the SHA-256 of "ckpt key name " and the key's lower-case hex digits. Integers are little-endian.
//
// A head leaves out the fields that are 0, false or empty, and its reader ignores unknown ones. An
// unknown verb is refused, and the connection stays open. Every request is safe to repeat.
//
//   Verb       Fields                         Body            Reply
//   examine    name, replace                                  blockers, free bytes, in_memory
//   begin      name, id, replace, unchecked,                  bytes of the list for `known`
//              arriving_bytes,
//              arriving_gpu_bytes
//   known      id, offset                                     A part of the ascending low halves of
//                                                             the hashes that the server has
//   reuse      id, hash, length, with_record                  location, and perhaps the record
//   put        id                             A record        location, once it is written
//   put-index  id, offset                     A part of it
//   commit     id, name                       The manifest,   The final manifest, once it is
//                                             without packs   durable
//   discard    id
//   open       name                                           The manifest
//   get-index  name, hash, offset                             A part of the index with that hash
//   get        name, hash, location                           Those bytes of a pack
//   list       A prefix as name                               A line of JSON for each snapshot
//   remove     name, id, perhaps snapshot                     Nothing, once it is gone
//   sweep                                                     Nothing, once all debris is gone
//   read-note  name                                           A series' record, and its version
//   swap-note  name, version                  The new text    swapped, if it still had that version
//   check      arrival                        A manifest      blockers
//   fill       arrival, the manifest's        A manifest,     filled, if some of those records are
//              length as offset               then an index   now on the GPUs
//   prepare    arrival                                        Nothing, which means READY
//   decide     id, go                                         decision
//   forget     id
//
// The client chooses each `id`, of 16 hex digits. A migration's upload is named "migration-ID".
// `reuse` checks the chunk, unless the upload is `unchecked`, and draws on about a million chunks
// of the newest snapshots. The server remembers the ids of its last 1,024 removals, so a repeated
// `remove` takes nothing more. A `swap-note` without a body removes the record.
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

/// A frame is this, a head of JSON, and a body. `content_check` is the low half of the head's hash
/// XOR the high half of the body's, and `header_check` the low half of the hash of all before it.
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
