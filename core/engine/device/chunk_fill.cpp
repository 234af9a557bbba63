#include <algorithm>

#include "core/base/log.h"
#include "core/engine/device/chunk_reader.h"
#include "core/engine/device/chunk_transfer.h"
#include "core/tracker/driver.h"

namespace ckpt {
namespace {

class Fill {
 public:
  Fill(const ChunkTransfer& transfer, const StoredChunks& chunks, SlotRing& ring)
      : transfer_(transfer),
        source_(*chunks.records),
        extents_(extents_of_stream(chunks.extents, transfer.stream)),
        ring_(ring) {}

  void run(const std::set<std::uint32_t>& taken) {
    std::vector<std::uint32_t> wanted = originals();
    std::erase_if(wanted, [&](std::uint32_t chunk) { return taken.contains(chunk); });
    decode(wanted);
    transfer_.pipeline.monitor().gauges().plain_bytes +=
        (extents_.size() - wanted.size()) * kChunkBytesMax;
    std::optional<std::uint32_t> wrong = verify();
    // Only the job's own decoding can tell a damaged record from a fault on the other way.
    if (wrong && taken.contains(*wrong)) {
      log::note("a chunk that was filled early is wrong, so all of those are read again");
      decode({taken.begin(), taken.end()});
      wrong = verify();
    }
    if (!wrong) return;
    if (*wrong >= extents_.size() || extents_[*wrong].is_zero())
      throw tracker_error(transfer_.pid, "could not clear its GPU memory");
    throw damaged_record(source_, extents_[*wrong].record);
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
    return found;
  }

  void decode(std::vector<std::uint32_t> chunks) {
    if (chunks.empty()) return;
    ring_.share_with(transfer_.link);
    transfer_.table.alternate_gpus(chunks);
    ChunkReader reader(transfer_.pipeline, source_, extents_, std::move(chunks), ring_);
    std::atomic<std::uint64_t>& done = transfer_.pipeline.monitor().gauges().plain_bytes;
    for (WaitNotice notice("storage to give the GPU's state"); !reader.is_done();
         notice.tick(done)) {
      if (transfer_.give_up) throw os_error("read the GPU's state", ECANCELED);
      tracker::Request request{tracker::Command::kDecode};
      for (const tracker::Item& item : reader.next(request.items.size(), kPollInterval))
        request.items[request.count++] = item;
      tracker::group_by_gpu(request);
      if (request.count > 0) transfer_.link.call(request);
      for (std::size_t i = 0; i < request.count; ++i) ring_.give_back(request.items[i].slot);
      done += request.count * kChunkBytesMax;
    }
  }

  // The first chunk that is wrong, if any.
  std::optional<std::uint32_t> verify() {
    const tracker::Reply reply =
        transfer_.link.call({tracker::Command::kVerify}, {}, tracker::kWrongBytes).reply;
    return reply.code == 0 ? std::nullopt : std::optional(reply.chunk);
  }

  const ChunkTransfer& transfer_;
  RecordSource& source_;
  const std::span<const Extent> extents_;
  SlotRing& ring_;
};

}  // namespace

void take_blocks(const ChunkTransfer& transfer, const GpuMap& map, FilledBlocks blocks,
                 std::set<std::uint32_t>& taken) {
  const ChunkTable& table = transfer.table;
  std::map<std::string, std::map<Hash, std::uint32_t>> lacking;  // by the GPU that they are now on
  const std::vector<GpuUse> parts = moved(table.parts(transfer.link.status()), map);
  std::uint32_t chunk = 0;
  for (const GpuUse& part : parts) {
    for (const std::uint64_t end = chunk + part.bytes / kChunkBytesMax; chunk < end; ++chunk) {
      if (table.is_original(chunk)) lacking[part.uuid].emplace(table.hash_of(chunk), chunk);
    }
  }
  while (!blocks.empty()) {
    const FilledBlock& block = blocks.front();
    const std::map<Hash, std::uint32_t>& wanted = lacking[block.gpu];
    tracker::Request request{tracker::Command::kTakeChunks};
    for (const Hash& content : block.contents) {
      const auto found = wanted.find(content);
      request.targets.at(request.count++) =
          found != wanted.end() ? found->second : tracker::kNoChunk;
    }
    const int fd = block.memory.get();
    if (transfer.link.call(request, {&fd, 1}, tracker::kOutOfMemory).reply.code != 0) {
      // The last block on that GPU makes room. Its chunks come from the store instead.
      const auto last =
          std::ranges::find(blocks.rbegin(), blocks.rend(), block.gpu, &FilledBlock::gpu);
      blocks.erase(std::prev(last.base()));
      continue;
    }
    for (const std::uint32_t target : std::span(request.targets).first(request.count)) {
      if (target != tracker::kNoChunk) taken.insert(target);
    }
    blocks.pop_front();
  }
}

void fill_chunks(const ChunkTransfer& transfer, const StoredChunks& chunks, SlotRing& ring,
                 const std::set<std::uint32_t>& taken) {
  Fill(transfer, chunks, ring).run(taken);
}

}  // namespace ckpt
