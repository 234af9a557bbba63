#include <algorithm>

#include "core/codec/cascade/cascade.h"
#include "core/engine/device/chunk_transfer.h"

namespace ckpt {
namespace {

// The CPU decodes and hashes one chunk in this many, so that kernels which a new GPU or driver gets
// wrong fail the save, and not the restore.
constexpr std::size_t kSpotCheckInterval = 128;

class Drain {
 public:
  Drain(const ChunkTransfer& transfer, ChunkStore& store, bool is_ahead = false)
      : transfer_(transfer), store_(store), is_ahead_(is_ahead) {}

  void send(std::span<const std::uint32_t> chunks, bool compress) {
    if (!ring_)
      ring_.emplace(is_ahead_ ? transfer_.table.chunks.size() : chunks.size())
          .share_with(transfer_.link);
    SlotRing& ring = *ring_;
    for (std::size_t next = 0; next < chunks.size(); watch()) {
      tracker::Request request{.command = tracker::Command::kEncode,
                               .compress = compress ? 1U : 0U};
      const std::size_t most = std::min(request.items.size(), chunks.size() - next);
      for (const std::uint32_t slot : ring.take(most, kPollInterval))
        request.items[request.count++] = {chunks[next++], slot};
      if (request.count == 0) continue;
      tracker::group_by_gpu(request);
      const tracker::Reply reply = transfer_.link.call(request).reply;
      for (std::size_t i = 0; i < request.count; ++i)
        submit(request.items[i].chunk, request.items[i].slot, reply.items[i].payload_bytes);
    }
    wait();
  }

  void refer_to(std::span<const std::uint32_t> chunks) {
    for (const std::uint32_t chunk : chunks) {
      writes_.start();
      store_.submit_known(header_of(chunk), [this](bool /*written*/) { writes_.finish(); });
    }
    wait();
  }

 private:
  RecordHeader header_of(std::uint32_t chunk) const {
    return {.encoding = transfer_.table.is_zero(chunk) ? Encoding::kZero : Encoding::kRaw,
            .stream = transfer_.stream,
            .length = kChunkBytesMax,
            .offset = std::uint64_t{chunk} * kChunkBytesMax,
            .sequence = chunk,
            .hash = transfer_.table.hash_of(chunk)};
  }

  void submit(std::uint32_t chunk, std::uint32_t slot, std::uint32_t payload_bytes) {
    if (payload_bytes == 0 || payload_bytes > kChunkBytesMax) throw wrong_kernels();
    RecordHeader header = is_ahead_ ? as_unplaced(header_of(chunk)) : header_of(chunk);
    header.payload_bytes = payload_bytes;
    if (payload_bytes < kChunkBytesMax) header.encoding = Encoding::kCascade;
    const auto store = [this, header, slot] {
      writes_.start();
      store_.submit_encoded(header, ring_->slot(slot), [this, slot](bool /*written*/) {
        ring_->give_back(slot);
        writes_.finish();
      });
    };
    if (submitted_++ % kSpotCheckInterval != 0) return store();
    transfer_.pipeline.run(writes_, [this, header, slot, store] {
      spot_check(header, ring_->slot(slot).subspan(sizeof header, header.payload_bytes));
      store();
    });
  }

  void spot_check(const RecordHeader& header, Bytes payload) const {
    Bytes plain = payload;
    std::vector<std::byte> steady;
    if (header.encoding == Encoding::kCascade) {
      steady.assign(payload.begin(), payload.end());
      if (!cascade::decode(steady, scratch_chunk())) throw wrong_kernels();
      plain = scratch_chunk();
    }
    if (hash_of(plain) != header.hash) throw wrong_kernels();
  }

  Error wrong_kernels() const {
    return tracker_error(transfer_.pid, "has encoded a chunk that does not match its hash");
  }

  void watch() {
    writes_.throw_if_failed();
    store_.throw_if_failed();
    if (transfer_.give_up) throw os_error("store the GPU's state", ECANCELED);
    notice_.tick(transfer_.pipeline.monitor().gauges().plain_bytes);
  }

  void wait() {
    while (!writes_.wait_briefly()) watch();
    watch();
  }

  const ChunkTransfer& transfer_;
  ChunkStore& store_;
  const bool is_ahead_;
  std::size_t submitted_ = 0;
  WaitNotice notice_{"storage to take the GPU's state"};
  std::optional<SlotRing> ring_;
  TaskGroup writes_;
};

}  // namespace

void drain_chunks(const ChunkTransfer& transfer, std::span<const std::uint32_t> chunks,
                  ChunkStore& store, bool compress) {
  std::vector<std::uint32_t> wanted;
  std::vector<std::uint32_t> known;
  for (const std::uint32_t chunk : chunks) {
    const bool is_new =
        transfer.table.is_original(chunk) && !store.has_checked(transfer.table.hash_of(chunk));
    (is_new ? wanted : known).push_back(chunk);
  }
  transfer.table.alternate_gpus(wanted);
  Drain drain(transfer, store);
  if (!wanted.empty()) drain.send(wanted, compress);
  drain.refer_to(known);
}

void drain_samples(const ChunkTransfer& transfer, ChunkTable& table, ChunkStore& store,
                   bool compress, const std::function<bool()>& is_enough) {
  Drain drain(transfer, store, true);
  for (std::size_t first = 0; first < kExtentsMax && !is_enough(); first += table.chunks.size()) {
    table = transfer.link.call_for_table(tracker::Command::kSample, first);
    if (table.chunks.empty()) break;
    std::vector<std::uint32_t> wanted;
    for (std::uint32_t chunk = 0; chunk < table.chunks.size(); ++chunk) {
      if (!table.is_zero(chunk) && !store.has_checked(table.hash_of(chunk)))
        wanted.push_back(chunk);
    }
    if (!wanted.empty()) drain.send(wanted, compress);
  }
}

}  // namespace ckpt
