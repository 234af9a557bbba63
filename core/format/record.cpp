#include "core/format/record.h"

namespace ckpt {
namespace {

constexpr std::uint64_t kNoSequence = UINT64_MAX;

std::uint64_t header_check(const RecordHeader& header) {
  return hash_of(bytes_of(header).first(offsetof(RecordHeader, header_check))).low;
}

bool is_coded(Encoding encoding) {
  return encoding == Encoding::kPlanes || encoding == Encoding::kCascade ||
         encoding == Encoding::kEncrypted;
}

std::uint32_t payload_check(Encoding encoding, Bytes payload) {
  return is_coded(encoding) ? static_cast<std::uint32_t>(hash_of(payload).low) : 0;
}

bool payload_size_fits(const RecordHeader& header) {
  switch (header.encoding) {
    case Encoding::kRaw:
      return header.payload_bytes == header.length;
    case Encoding::kPlanes:
    case Encoding::kCascade:
      return header.payload_bytes < header.length;
    case Encoding::kEncrypted:
      return header.payload_bytes >= kEncryptionBytes &&
             header.payload_bytes <= header.length + kEncryptionBytes;
    case Encoding::kZero:
    case Encoding::kDuplicate:
      return header.payload_bytes == 0;
  }
  return false;
}

}  // namespace

std::uint32_t RecordHeader::record_bytes() const {
  return static_cast<std::uint32_t>(
      round_up(sizeof(RecordHeader) + payload_bytes, kRecordAlignment));
}

RecordHeader describe_chunk(Bytes plain) {
  const auto length = static_cast<std::uint32_t>(plain.size());
  if (is_zero(plain)) return {.encoding = Encoding::kZero, .length = length};
  return {.length = length, .hash = hash_of(plain)};
}

RecordHeader as_unplaced(RecordHeader header) {
  header.stream = kStreamsMax - 1;
  header.offset = 0;
  header.sequence = kNoSequence;
  return header;
}

bool is_unplaced(const RecordHeader& header) { return header.sequence == kNoSequence; }

Bytes seal_record(RecordHeader& header, MutableBytes buffer) {
  const MutableBytes record = buffer.first(header.record_bytes());
  const MutableBytes body = record.subspan(sizeof header);
  header.payload_check = payload_check(header.encoding, body.first(header.payload_bytes));
  header.header_check = header_check(header);
  store(record, header);
  std::memset(body.data() + header.payload_bytes, 0, body.size() - header.payload_bytes);
  return record;
}

Bytes restamp_record(MutableBytes record, const RecordHeader& write) {
  auto header = load<RecordHeader>(record);
  header.stream = write.stream;
  header.offset = write.offset;
  header.sequence = write.sequence;
  header.header_check = header_check(header);
  store(record, header);
  return record.first(header.record_bytes());
}

bool holds_content(Bytes record, Hash hash, std::uint32_t length) {
  const std::optional<RecordHeader> header = parse_record_header(record);
  if (!header || header->hash != hash || header->length != length) return false;
  const std::optional<Bytes> payload = record_payload(*header, record);
  return payload && (is_coded(header->encoding) ||
                     (header->encoding == Encoding::kRaw && hash_of(*payload) == hash));
}

std::optional<RecordHeader> parse_record_header(Bytes bytes) {
  if (bytes.size() < sizeof(RecordHeader)) return std::nullopt;
  const auto header = load<RecordHeader>(bytes);
  if (header.magic != RecordHeader::kMagic || header.header_check != header_check(header) ||
      header.length == 0 || header.length > kChunkBytesMax ||
      header.offset > kStreamBytesMax - header.length || header.stream >= kStreamsMax ||
      !payload_size_fits(header)) {
    return std::nullopt;
  }
  return header;
}

std::optional<Bytes> record_payload(const RecordHeader& header, Bytes record) {
  if (!header.fills(record.size())) return std::nullopt;
  const Bytes payload = record.subspan(sizeof header, header.payload_bytes);
  if (header.payload_check != payload_check(header.encoding, payload) ||
      !is_zero(record.subspan(sizeof header + payload.size()))) {
    return std::nullopt;
  }
  return payload;
}

}  // namespace ckpt
