#include <algorithm>

#include "core/engine/device/chunk_transfer.h"

namespace ckpt {
namespace {

class Fill {
 public:
  Fill(const ChunkTransfer& transfer, const StoredChunks& chunks, SlotRing& ring)
      : transfer_(transfer),
        source_(*chunks.records),
        extents_(extents_of_stream(chunks.extents, transfer.stream)),
        ring_(ring) {}

  void run() {
    const std::vector<std::uint32_t> wanted = originals();
    WaitNotice notice("storage to give the GPU's state");
    std::size_t next = 0;
    for (std::size_t done = 0; done < wanted.size(); notice.tick(done)) {
      reads_.throw_if_failed();
      if (transfer_.give_up) throw os_error("read the GPU's state", ECANCELED);
      for (const std::uint32_t slot : ring_.take(wanted.size() - next, Duration(0)))
        start_read({wanted[next++], slot});
      done += decode_what_has_arrived();
    }
    transfer_.pipeline.monitor().gauges().plain_bytes +=
        (extents_.size() - wanted.size()) * kChunkBytesMax;
    const tracker::Reply reply =
        transfer_.link.call({tracker::Command::kVerify}, {}, tracker::kWrongBytes).reply;
    if (reply.code == 0) return;
    if (reply.chunk >= extents_.size() || extents_[reply.chunk].is_zero())
      throw tracker_error(transfer_.pid, "could not clear its GPU memory");
    throw damaged_record(source_, extents_[reply.chunk].record);
  }

 private:
  std::vector<std::uint32_t> originals() const {
    const ChunkTable& table = transfer_.table;
    std::vector<std::uint32_t> found;
    bool agrees = extents_.size() == table.chunks.size();
    for (std::uint32_t i = 0; agrees && i < extents_.size(); ++i) {
      agrees = extents_[i].hash == table.hash_of(i) && extents_[i].length == kChunkBytesMax &&
               extents_[i].is_zero() == table.is_zero(i);
      if (table.is_original(i)) found.push_back(i);
    }
    if (!agrees) throw damage("the snapshot", "its GPU memory is not what the job had");
    table.alternate_gpus(found);
    return found;
  }

  void start_read(tracker::Item item) {
    transfer_.pipeline.run(reads_, [this, item] {
      const RecordLocation location = extents_[item.chunk].record;
      reads_.start();
      source_.read(location, ring_.slot(item.slot).first(location.bytes),
                   [this, item](std::exception_ptr failure) {
                     try {
                       if (!failure) on_read(item);
                     } catch (...) {
                       failure = std::current_exception();
                     }
                     reads_.finish(failure);
                   });
    });
  }

  // The payload needs no check here: the GPU hashes what it has decoded.
  void on_read(tracker::Item item) {
    const Extent& extent = extents_[item.chunk];
    const MutableBytes slot = ring_.slot(item.slot);
    const Bytes record = slot.first(extent.record.bytes);
    const std::optional<RecordHeader> header = parse_record_header(record);
    if (!header || header->hash != extent.hash || !header->fills(record.size()) ||
        !is_zero(record.subspan(sizeof(RecordHeader) + header->payload_bytes))) {
      throw damaged_record(source_, extent.record);
    }
    item.payload_bytes = header->payload_bytes;
    if (header->encoding != Encoding::kPlanes) return note_arrival(item);
    transfer_.pipeline.run(reads_, [this, item, &extent, slot, record] {
      // zstd must not read or write memory that the job can.
      const std::vector<std::byte> steady(record.begin(), record.end());
      transfer_.pipeline.decode(source_, extent, steady, scratch_chunk());
      std::ranges::copy(scratch_chunk(), slot.begin() + tracker::kPayloadOffset);
      note_arrival({item.chunk, item.slot, kChunkBytesMax});
    });
  }

  void note_arrival(const tracker::Item& item) {
    const std::lock_guard lock(mutex_);
    arrived_.push_back(item);
    has_arrived_.notify_one();
  }

  std::size_t decode_what_has_arrived() {
    tracker::Request request{tracker::Command::kDecode};
    {
      const Counted waiting(transfer_.pipeline.monitor().gauges().waiting_for_storage);
      std::unique_lock lock(mutex_);
      has_arrived_.wait_for(lock, kPollInterval, [this] { return !arrived_.empty(); });
      for (; !arrived_.empty() && request.count < request.items.size(); arrived_.pop_back())
        request.items[request.count++] = arrived_.back();
    }
    tracker::group_by_gpu(request);
    if (request.count > 0) transfer_.link.call(request);
    for (std::size_t i = 0; i < request.count; ++i) ring_.give_back(request.items[i].slot);
    transfer_.pipeline.monitor().gauges().plain_bytes += request.count * kChunkBytesMax;
    return request.count;
  }

  const ChunkTransfer& transfer_;
  RecordSource& source_;
  const std::span<const Extent> extents_;
  SlotRing& ring_;
  std::mutex mutex_;
  std::condition_variable has_arrived_;
  std::vector<tracker::Item> arrived_;
  TaskGroup reads_;
};

}  // namespace

void fill_chunks(const ChunkTransfer& transfer, const StoredChunks& chunks, SlotRing& ring) {
  ring.share_with(transfer.link);
  Fill(transfer, chunks, ring).run();
}

}  // namespace ckpt
