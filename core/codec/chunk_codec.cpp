#include "core/codec/chunk_codec.h"

#define ZSTD_STATIC_LINKING_ONLY  // for ZSTD_c_literalCompressionMode
#include <zstd.h>

#include <algorithm>
#include <new>

#include "core/codec/cascade/cascade.h"

namespace ckpt {
namespace {

// A block's planes stay in the L2 cache, and a bf16 plane is exactly one zstd block.
constexpr std::size_t kBlockBytes = 256 * kKiB;

struct SegmentHeader {
  std::uint32_t plain_bytes = 0;
  std::uint16_t width = 0;
  std::uint16_t rotated = 0;
};
using PlaneSize = std::uint32_t;

// Dense floats, of which zstd would make little more than the cascade does, and slowly.
bool suits_cascade(Bytes plain) {
  if (plain.size() % cascade::kTileBytes != 0) return false;
  const Guess guess = guess_layout(plain);
  return !guess.repetitive && guess.layout.width > 1 && guess.gains[guess.layout.width - 1] &&
         std::ranges::count(guess.gains, true) == 1;
}

}  // namespace

void ChunkCodec::FreeContext::operator()(ZSTD_CCtx* context) const { ZSTD_freeCCtx(context); }
void ChunkCodec::FreeContext::operator()(ZSTD_DCtx* context) const { ZSTD_freeDCtx(context); }

ChunkCodec& ChunkCodec::local() {
  thread_local ChunkCodec codec;
  return codec;
}

ChunkCodec::ChunkCodec()
    : matcher_(ZSTD_createCCtx()),
      entropy_coder_(ZSTD_createCCtx()),
      decoder_(ZSTD_createDCtx()),
      planes_(Mapping::anonymous(kChunkBytesMax)) {
  if (!matcher_ || !entropy_coder_ || !decoder_) throw std::bad_alloc();
  ZSTD_CCtx_setParameter(matcher_.get(), ZSTD_c_compressionLevel, 1);
  // Planes have no repeats, and looking for them would take most of the time. This leaves only
  // zstd's Huffman stage. A zstd that rejects a setting still writes correct frames.
  ZSTD_CCtx* coder = entropy_coder_.get();
  ZSTD_CCtx_setParameter(coder, ZSTD_c_compressionLevel, 1);
  ZSTD_CCtx_setParameter(coder, ZSTD_c_targetLength, ZSTD_TARGETLENGTH_MAX);
  ZSTD_CCtx_setParameter(coder, ZSTD_c_minMatch, 7);
  ZSTD_CCtx_setParameter(coder, ZSTD_c_hashLog, ZSTD_HASHLOG_MIN);
  ZSTD_CCtx_setParameter(coder, ZSTD_c_literalCompressionMode, ZSTD_ps_enable);
}

Bytes ChunkCodec::encode_record(Bytes plain, bool compress, RecordHeader& header,
                                MutableBytes buffer) {
  const MutableBytes payload = buffer.subspan(sizeof header, plain.size());
  const MutableBytes room = payload.first(plain.size() - 1);
  std::optional<std::size_t> compressed;
  if (compress && suits_cascade(plain)) compressed = cascade::encode(plain, room);
  header.encoding = compressed ? Encoding::kCascade : Encoding::kPlanes;
  if (compress && !compressed) compressed = this->compress(plain, room);
  if (!compressed) std::memcpy(payload.data(), plain.data(), plain.size());
  if (!compressed) header.encoding = Encoding::kRaw;
  header.payload_bytes = static_cast<std::uint32_t>(compressed.value_or(plain.size()));
  return seal_record(header, buffer);
}

bool ChunkCodec::is_intact(Bytes record, Hash expected, MutableBytes plain) {
  const std::optional<RecordHeader> header = parse_record_header(record);
  return header && header->encoding == Encoding::kEncrypted
             ? holds_content(record, expected, header->length) && header->length == plain.size()
             : decode_record(record, expected, plain);
}

bool ChunkCodec::decode_record(Bytes record, Hash expected, MutableBytes plain, Check check) {
  const std::optional<RecordHeader> header = parse_record_header(record);
  if (!header || header->length != plain.size() || header->hash != expected) return false;
  // Before the payload's check, which then finds it in the cache: decoding hides the wait for
  // memory.
  const bool is_cascade = header->encoding == Encoding::kCascade;
  if (is_cascade) {
    if (!header->fills(record.size()) ||
        !cascade::decode(record.subspan(sizeof *header, header->payload_bytes), plain)) {
      return false;
    }
    if (check == Check::kPlainBytes) return hash_of(plain) == expected;
  }
  const std::optional<Bytes> payload = record_payload(*header, record);
  if (!payload) return false;
  if (header->encoding == Encoding::kRaw) {
    std::memcpy(plain.data(), payload->data(), plain.size());
  } else if (!is_cascade &&
             (header->encoding != Encoding::kPlanes || !decompress(*payload, plain))) {
    return false;
  }
  return hash_of(plain) == expected;
}

std::optional<std::size_t> ChunkCodec::compress(Bytes plain, MutableBytes payload) {
  MutableBytes room = payload;
  // Repetitive blocks gather into one segment, so that matches can reach across them.
  std::size_t written = 0;
  const auto append_repetitive_up_to = [&](std::size_t end) {
    const Guess whole{.repetitive = true, .gains = {true}};
    return end == written || append_segment(plain.subspan(written, end - written), whole, room);
  };
  for (std::size_t at = 0; at < plain.size();) {
    std::size_t length = std::min(kBlockBytes, plain.size() - at);
    if (length > Layout::kWidthMax) length = round_down(length, Layout::kWidthMax);
    const Bytes block = plain.subspan(at, length);
    if (const Guess guess = guess_layout(block); !guess.repetitive) {
      if (!append_repetitive_up_to(at) || !append_segment(block, guess, room)) return std::nullopt;
      written = at + length;
    }
    at += length;
  }
  if (!append_repetitive_up_to(plain.size())) return std::nullopt;
  return payload.size() - room.size();
}

bool ChunkCodec::append_segment(Bytes plain, const Guess& guess, MutableBytes& payload) {
  if (payload.size() < sizeof(SegmentHeader)) return false;
  const Layout layout = guess.layout;
  store(payload, SegmentHeader{static_cast<std::uint32_t>(plain.size()), layout.width,
                               static_cast<std::uint16_t>(layout.rotated)});
  payload = payload.subspan(sizeof(SegmentHeader));

  // Even a single plane is copied: zstd must not read memory that the job can write.
  const std::size_t count = plain.size() / layout.width;
  std::array<std::byte*, Layout::kWidthMax> planes{};
  for (std::size_t k = 0; k < layout.width; ++k) planes[k] = planes_.bytes().data() + k * count;
  split_planes(layout, plain, planes);

  ZSTD_CCtx* context = guess.repetitive ? matcher_.get() : entropy_coder_.get();
  for (std::size_t k = 0; k < layout.width; ++k) {
    if (payload.size() < sizeof(PlaneSize)) return false;
    const MutableBytes room = payload.subspan(sizeof(PlaneSize));
    std::size_t size = count;
    if (guess.gains[k]) size = ZSTD_compress2(context, room.data(), room.size(), planes[k], count);
    if (ZSTD_isError(size) != 0 || size >= count) {
      if (room.size() < count) return false;
      size = count;
      std::memcpy(room.data(), planes[k], count);
    }
    store(payload, static_cast<PlaneSize>(size));
    payload = room.subspan(size);
  }
  return true;
}

bool ChunkCodec::decompress(Bytes payload, MutableBytes plain) {
  if (plain.size() > kChunkBytesMax) return false;
  while (!payload.empty()) {
    if (!take_segment(payload, plain)) return false;
  }
  return plain.empty();
}

bool ChunkCodec::take_segment(Bytes& payload, MutableBytes& plain) {
  if (payload.size() < sizeof(SegmentHeader)) return false;
  const auto header = load<SegmentHeader>(payload);
  payload = payload.subspan(sizeof header);
  const bool known_layout = header.width == 1
                                ? header.rotated == 0
                                : (header.width == 2 || header.width == 4) && header.rotated <= 1;
  if (!known_layout || header.plain_bytes == 0 || header.plain_bytes > plain.size() ||
      header.plain_bytes % header.width != 0) {
    return false;
  }

  const std::size_t count = header.plain_bytes / header.width;
  std::array<const std::byte*, Layout::kWidthMax> planes{};
  for (std::size_t k = 0; k < header.width; ++k) {
    if (payload.size() < sizeof(PlaneSize)) return false;
    const auto size = load<PlaneSize>(payload);
    payload = payload.subspan(sizeof size);
    if (size > payload.size() || size > count) return false;
    planes[k] = payload.data();
    if (size < count) {
      std::byte* plane = header.width == 1 ? plain.data() : planes_.bytes().data() + k * count;
      if (ZSTD_decompressDCtx(decoder_.get(), plane, count, payload.data(), size) != count) {
        return false;
      }
      planes[k] = plane;
    }
    payload = payload.subspan(size);
  }
  join_planes({static_cast<std::uint8_t>(header.width), header.rotated != 0}, planes,
              plain.first(header.plain_bytes));
  plain = plain.subspan(header.plain_bytes);
  return true;
}

}  // namespace ckpt
