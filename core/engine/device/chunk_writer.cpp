#include "core/engine/device/chunk_writer.h"

#include "core/codec/cascade/cascade.h"

namespace ckpt {
namespace {

// The CPU decodes and hashes one chunk in this many, so that kernels which a new GPU or driver gets
// wrong fail the save, and not the restore.
constexpr std::size_t kSpotCheckInterval = 128;

}  // namespace

SortedChunks sort_chunks(const ChunkTable& table, std::span<const std::uint32_t> chunks,
                         const ChunkStore& store) {
  SortedChunks sorted;
  for (const std::uint32_t chunk : chunks) {
    const bool is_new = table.is_original(chunk) && !store.has_checked(table.hash_of(chunk));
    (is_new ? sorted.wanted : sorted.known).push_back(chunk);
  }
  return sorted;
}

void ChunkWriter::submit(const tracker::Item& item, MutableBytes slot,
                         const std::function<void()>& on_free) {
  if (item.payload_bytes == 0 || item.payload_bytes > kChunkBytesMax) throw wrong_kernels();
  RecordHeader header = is_ahead_ ? as_unplaced(header_of(item.chunk)) : header_of(item.chunk);
  header.payload_bytes = item.payload_bytes;
  if (item.payload_bytes < kChunkBytesMax) header.encoding = Encoding::kCascade;
  const auto store = [this, header, slot, on_free] {
    writes_.start();
    store_.submit_encoded(header, slot, [this, on_free](bool /*written*/) {
      on_free();
      writes_.finish();
    });
  };
  if (submitted_++ % kSpotCheckInterval != 0) return store();
  transfer_.pipeline.run(writes_, [this, header, slot, store] {
    spot_check(header, slot.subspan(sizeof header, header.payload_bytes));
    store();
  });
}

void ChunkWriter::refer_to(std::span<const std::uint32_t> chunks) {
  wait();
  for (const std::uint32_t chunk : chunks) {
    writes_.start();
    store_.submit_known(header_of(chunk), [this](bool /*written*/) { writes_.finish(); });
  }
  wait();
}

void ChunkWriter::watch() {
  writes_.throw_if_failed();
  store_.throw_if_failed();
  if (transfer_.give_up) throw os_error("store the GPU's state", ECANCELED);
  notice_.tick(transfer_.pipeline.monitor().gauges().plain_bytes);
}

void ChunkWriter::wait(std::size_t left) {
  while (!writes_.wait_briefly(left)) watch();
  watch();
}

RecordHeader ChunkWriter::header_of(std::uint32_t chunk) const {
  return {.encoding = transfer_.table.is_zero(chunk) ? Encoding::kZero : Encoding::kRaw,
          .stream = transfer_.stream,
          .length = kChunkBytesMax,
          .offset = std::uint64_t{chunk} * kChunkBytesMax,
          .sequence = chunk,
          .hash = transfer_.table.hash_of(chunk)};
}

void ChunkWriter::spot_check(const RecordHeader& header, Bytes payload) const {
  Bytes plain = payload;
  std::vector<std::byte> steady;
  if (header.encoding == Encoding::kCascade) {
    steady.assign(payload.begin(), payload.end());
    if (!cascade::decode(steady, scratch_chunk())) throw wrong_kernels();
    plain = scratch_chunk();
  }
  if (hash_of(plain) != header.hash) throw wrong_kernels();
}

Error ChunkWriter::wrong_kernels() const {
  return tracker_error(transfer_.pid, "has encoded a chunk that does not match its hash");
}

}  // namespace ckpt
