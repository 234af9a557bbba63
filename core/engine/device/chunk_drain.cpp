#include <algorithm>
#include <set>

#include "core/engine/device/chunk_writer.h"

namespace ckpt {
namespace {

void send_through(SlotRing& ring, TrackerLink& link, std::span<const std::uint32_t> chunks,
                  ChunkWriter& writer, bool compress) {
  for (std::size_t next = 0; next < chunks.size(); writer.watch()) {
    tracker::Request request{.command = tracker::Command::kEncode, .compress = compress ? 1U : 0U};
    const std::size_t most = std::min(request.items.size(), chunks.size() - next);
    for (const std::uint32_t slot : ring.take(most, kPollInterval))
      request.items[request.count++] = {chunks[next++], slot};
    if (request.count == 0) continue;
    tracker::group_by_gpu(request);
    const tracker::Reply reply = link.call(request).reply;
    for (std::size_t i = 0; i < request.count; ++i) {
      tracker::Item item = request.items[i];
      item.payload_bytes = reply.items[i].payload_bytes;
      writer.submit(item, ring.slot(item.slot), [&ring, item] { ring.give_back(item.slot); });
    }
  }
  writer.wait();
}

// Calls `use` with the chunks that `store` lacks of each sample, until it returns false.
void for_each_sample(TrackerLink& link, ChunkTable& table, const ChunkStore& store,
                     const std::function<bool(const std::vector<std::uint32_t>&)>& use) {
  for (std::size_t first = 0; first < kExtentsMax; first += table.chunks.size()) {
    table = link.call_for_table(tracker::Command::kSample, first);
    if (table.chunks.empty() || !use(sort_chunks(table, table.all(), store).wanted)) return;
  }
}

}  // namespace

void drain_chunks(const ChunkTransfer& transfer, std::span<const std::uint32_t> chunks,
                  ChunkStore& store, bool compress) {
  SortedChunks sorted = sort_chunks(transfer.table, chunks, store);
  transfer.table.alternate_gpus(sorted.wanted);
  std::optional<SlotRing> ring;
  ChunkWriter writer(transfer, store);
  if (!sorted.wanted.empty()) {
    ring.emplace(sorted.wanted.size()).share_with(transfer.link);
    send_through(*ring, transfer.link, sorted.wanted, writer, compress);
  }
  writer.refer_to(sorted.known);
}

std::vector<SampledChunk> drain_samples(const ChunkTransfer& transfer, ChunkTable& table,
                                        ChunkStore& store, bool compress,
                                        const std::function<bool()>& is_enough) {
  std::vector<SampledChunk> seen;
  if (is_enough()) return seen;
  std::optional<SlotRing> ring;
  ChunkWriter writer(transfer, store, true);
  for_each_sample(transfer.link, table, store, [&](const std::vector<std::uint32_t>& wanted) {
    if (!wanted.empty() && !ring) ring.emplace(table.chunks.size()).share_with(transfer.link);
    if (!wanted.empty()) send_through(*ring, transfer.link, wanted, writer, compress);
    for (const std::uint32_t chunk : table.all()) {
      if (!table.is_zero(chunk)) seen.push_back({table.gpu_of(chunk), table.hash_of(chunk)});
    }
    return !is_enough();
  });
  return seen;
}

std::size_t count_new_chunks(TrackerLink& link, const ChunkStore& store) {
  std::set<Hash> contents;
  ChunkTable table;
  for_each_sample(link, table, store, [&](const std::vector<std::uint32_t>& wanted) {
    for (const std::uint32_t chunk : wanted) contents.insert(table.hash_of(chunk));
    return true;
  });
  return contents.size();
}

}  // namespace ckpt
