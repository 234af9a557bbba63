#include "core/engine/device/chunk_reader.h"

#include <algorithm>

namespace ckpt {

ChunkReader::ChunkReader(Pipeline& pipeline, RecordSource& source, std::span<const Extent> extents,
                         std::vector<std::uint32_t> wanted, SlotRing& ring)
    : pipeline_(pipeline),
      source_(source),
      extents_(extents),
      wanted_(std::move(wanted)),
      ring_(ring) {}

std::vector<tracker::Item> ChunkReader::next(std::size_t most, Duration patience) {
  reads_.throw_if_failed();
  for (const std::uint32_t slot : ring_.take(wanted_.size() - started_, Duration(0)))
    start_read({wanted_[started_++], slot});
  const Counted waiting(pipeline_.monitor().gauges().waiting_for_storage);
  std::unique_lock lock(mutex_);
  has_arrived_.wait_for(lock, patience, [this] { return !arrived_.empty(); });
  std::vector<tracker::Item> items;
  for (; !arrived_.empty() && items.size() < most; arrived_.pop_front())
    items.push_back(arrived_.front());
  handed_out_ += items.size();
  return items;
}

Hash ChunkReader::hash_of(const tracker::Item& item) const {
  return load<RecordHeader>(ring_.slot(item.slot)).hash;
}

void ChunkReader::start_read(tracker::Item item) {
  pipeline_.run(reads_, [this, item] {
    const RecordLocation location = extents_[item.chunk].record;
    reads_.start();
    source_.read(location, ring_.slot(item.slot).first(location.bytes),
                 [this, item](const std::exception_ptr& failure) {
                   reads_.finish(failure ? failure : thrown_by([&] { on_read(item); }));
                 });
  });
}

// The payload needs no check here: the GPU hashes what it has decoded.
void ChunkReader::on_read(tracker::Item item) {
  Extent extent = extents_[item.chunk];
  const MutableBytes slot = ring_.slot(item.slot);
  const Bytes record = slot.first(extent.record.bytes);
  const std::optional<RecordHeader> header = parse_record_header(record);
  if (header && extent.hash == Hash()) extent.hash = header->hash;
  if (!header || header->hash != extent.hash || header->payload_bytes > kChunkBytesMax ||
      !header->fills(record.size()) ||
      !is_zero(record.subspan(sizeof(RecordHeader) + header->payload_bytes))) {
    throw damaged_record(source_, extent.record);
  }
  item.payload_bytes = header->payload_bytes;
  if (header->encoding != Encoding::kPlanes) return note_arrival(item);
  pipeline_.run(reads_, [this, item, extent, slot, record] {
    // zstd must not read or write memory that the job can.
    const std::vector<std::byte> steady(record.begin(), record.end());
    pipeline_.decode(source_, extent, steady, scratch_chunk());
    std::ranges::copy(scratch_chunk(), slot.begin() + tracker::kPayloadOffset);
    note_arrival({item.chunk, item.slot, kChunkBytesMax});
  });
}

void ChunkReader::note_arrival(const tracker::Item& item) {
  const std::lock_guard lock(mutex_);
  arrived_.push_back(item);
  has_arrived_.notify_one();
}

}  // namespace ckpt
