#pragma once

#include <memory>
#include <optional>

#include "core/base/mapping.h"
#include "core/codec/layout_guess.h"
#include "core/format/record.h"

struct ZSTD_CCtx_s;
struct ZSTD_DCtx_s;

namespace ckpt {

/// How much of a record must be intact. Either way its plain bytes must have their hash.
enum class Check {
  kEveryByte,
  kPlainBytes,  ///< Enough for a restore. Bits that decoding ignores may go unchecked.
};

/// Turns chunks into records and back. It is lossless and float-aware: numeric data is cut into
/// byte planes. If only the exponents gain, the cascade codes them, and otherwise zstd takes the
/// planes that do. Not thread-safe; use local().
class ChunkCodec {
 public:
  /// The calling thread's codec.
  static ChunkCodec& local();

  /// Builds the record for `plain` in `buffer`, which needs kRecordBytesMax. `header` is one from
  /// describe_chunk(), and not that of zeros. A chunk that does not shrink is stored raw. It is
  /// safe, though useless, for another process to change `plain` meanwhile.
  Bytes encode_record(Bytes plain, bool compress, RecordHeader& header, MutableBytes buffer);

  /// Decodes `record` into `plain`. False unless it is intact, of that length and has that hash.
  [[nodiscard]] bool decode_record(Bytes record, Hash expected, MutableBytes plain,
                                   Check check = Check::kEveryByte);
  /// As decode_record, but `plain` is only scratch, so an encrypted record can pass by its
  /// checksum.
  [[nodiscard]] bool is_intact(Bytes record, Hash expected, MutableBytes plain);

  /// The payload of Encoding::kPlanes; nothing if it would not fit in `payload`.
  std::optional<std::size_t> compress(Bytes plain, MutableBytes payload);
  /// False if `payload` is malformed or of another length than `plain`.
  [[nodiscard]] bool decompress(Bytes payload, MutableBytes plain);

 private:
  struct FreeContext {
    void operator()(ZSTD_CCtx_s* context) const;
    void operator()(ZSTD_DCtx_s* context) const;
  };

  ChunkCodec();
  /// These consume the front of `payload`.
  bool append_segment(Bytes plain, const Guess& guess, MutableBytes& payload);
  bool take_segment(Bytes& payload, MutableBytes& plain);

  std::unique_ptr<ZSTD_CCtx_s, FreeContext> matcher_;
  std::unique_ptr<ZSTD_CCtx_s, FreeContext> entropy_coder_;
  std::unique_ptr<ZSTD_DCtx_s, FreeContext> decoder_;
  Mapping planes_;
};

}  // namespace ckpt
