#pragma once

#include <optional>

#include "core/format/hash.h"
#include "core/format/limits.h"

// A record is a header, a payload, and zeros up to kRecordAlignment. See docs/format.md.
namespace ckpt {

enum class Encoding : std::uint32_t {
  kRaw = 0,
  kPlanes = 1,     ///< See core/codec/chunk_codec.h.
  kZero = 2,       ///< No payload and no hash: the chunk is all zeros.
  kDuplicate = 3,  ///< No payload: another record with the same hash has the bytes.
  kCascade = 4,    ///< From format 2. See core/codec/cascade.
  kEncrypted = 5,  ///< From format 2. Holds another record. See core/encryption.
};

/// What encryption adds to a payload.
inline constexpr std::uint32_t kEncryptionBytes = 112;

struct RecordHeader {
  static constexpr std::uint32_t kMagic = 0x31524b43;  // "CKR1"

  std::uint32_t magic = kMagic;
  Encoding encoding = Encoding::kRaw;
  std::uint32_t stream = 0;
  std::uint32_t length = 0;
  std::uint64_t offset = 0;
  std::uint64_t sequence = 0;  ///< Counts a stream's writes from 0. A later write wins.
  std::uint32_t payload_bytes = 0;
  std::uint32_t payload_check = 0;  ///< Of a coded payload; `hash` covers a raw payload.
  Hash hash;                        ///< Of the plain bytes.
  std::uint64_t header_check = 0;

  /// Header, payload and padding.
  std::uint32_t record_bytes() const;
  /// Whether the record can have that much room. One that was decrypted may have a page to spare.
  bool fills(std::size_t bytes) const {
    return bytes == record_bytes() || bytes == record_bytes() + kRecordAlignment;
  }
};
static_assert(sizeof(RecordHeader) == 64 && std::has_unique_object_representations_v<RecordHeader>);

/// The length and hash of `plain`, as a raw record or one of zeros has them.
RecordHeader describe_chunk(Bytes plain);

/// Completes the record whose payload already follows the header's place in `buffer`: fills in
/// the checks of `header`, stores it and pads. Returns the whole record.
Bytes seal_record(RecordHeader& header, MutableBytes buffer);

/// Gives an intact record, in place, the stream, offset and sequence of `write`.
Bytes restamp_record(MutableBytes record, const RecordHeader& write);

/// Whether `record` is whole and has that content, as far as can be told without decoding it.
bool holds_content(Bytes record, Hash hash, std::uint32_t length);

/// The header that starts `bytes`, if it is intact and within the limits.
std::optional<RecordHeader> parse_record_header(Bytes bytes);

/// The payload of `record`, if its size, padding and payload check agree with `header`.
std::optional<Bytes> record_payload(const RecordHeader& header, Bytes record);

/// For a record that only holds a content, which other writes may refer to.
RecordHeader as_unplaced(RecordHeader header);
bool is_unplaced(const RecordHeader& header);

}  // namespace ckpt
