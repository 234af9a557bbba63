#include "core/pipeline/verify.h"

#include <algorithm>
#include <tuple>

namespace ckpt {
namespace {

// The part of a pack between two needed records.
struct Gap {
  std::uint32_t pack = 0;
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
};

// The records that hold some of a stream's final content, each once, in the order of the packs.
std::vector<Extent> needed_records(const Snapshot& snapshot,
                                   bool (*is_wanted)(StreamKind) = nullptr) {
  std::vector<Extent> records;
  for (std::uint32_t stream = 0; stream < snapshot.manifest.streams.size(); ++stream) {
    if (is_wanted != nullptr && !is_wanted(snapshot.manifest.streams[stream].kind)) continue;
    for (const Piece& piece : resolve_pieces(extents_of_stream(snapshot.chunks.extents, stream),
                                             snapshot.manifest.streams[stream].bytes)) {
      if (piece.extent != nullptr) records.push_back(*piece.extent);
    }
  }
  const auto key = [](const Extent& e) {
    return std::tie(e.record.pack, e.record.offset, e.record.bytes, e.length, e.hash);
  };
  std::sort(records.begin(), records.end(),
            [&](const Extent& a, const Extent& b) { return key(a) < key(b); });
  records.erase(std::unique(records.begin(), records.end(),
                            [&](const Extent& a, const Extent& b) { return key(a) == key(b); }),
                records.end());
  return records;
}

std::vector<Gap> gaps_between(const std::vector<Extent>& records, const Manifest& manifest) {
  std::vector<Gap> gaps;
  auto next = records.begin();
  for (std::uint32_t pack = 0; pack < manifest.packs.size(); ++pack) {
    std::uint64_t position = 0;
    for (; next != records.end() && next->record.pack == pack; ++next) {
      if (position < next->record.offset) gaps.push_back({pack, position, next->record.offset});
      position = next->record.offset + next->record.bytes;
    }
    const std::uint64_t size = manifest.packs[pack].bytes;
    if (position < size) gaps.push_back({pack, position, size});
  }
  // What else is in a shared pack is another snapshot's concern.
  std::erase_if(gaps, [&](const Gap& gap) { return manifest.packs[gap.pack].shared; });
  return gaps;
}

void verify_gap(Pipeline& pipeline, RecordSource& source, Gap gap) {
  Bytes ahead;  // records without a payload come in runs, which are read at one go
  while (gap.begin < gap.end) {
    if (ahead.empty()) {
      const auto bytes = static_cast<std::uint32_t>(std::min(gap.end - gap.begin, kChunkBytesMax));
      ahead = pipeline.read_record(source, {gap.pack, bytes, gap.begin});
    }
    const std::optional<RecordHeader> header = parse_record_header(ahead);
    const bool fits = header && header->record_bytes() <= gap.end - gap.begin;
    const RecordLocation place{gap.pack, fits ? header->record_bytes() : 0, gap.begin};
    if (!fits) throw damaged_record(source, place);
    if (header->payload_bytes > 0 && header->encoding != Encoding::kEncrypted) {
      pipeline.read_chunk(source, extent_of(*header, place));
      ahead = {};
    } else {
      if (ahead.size() < place.bytes) ahead = pipeline.read_record(source, place);
      if (!record_payload(*header, ahead.first(place.bytes))) throw damaged_record(source, place);
      ahead = ahead.subspan(place.bytes);
    }
    gap.begin += header->record_bytes();
  }
}

void verify_around(Pipeline& pipeline, Snapshot& snapshot, const std::vector<Extent>& needed) {
  const std::vector<Gap> gaps = gaps_between(needed, snapshot.manifest);
  pipeline.for_each(gaps.size(), [&](std::size_t i) {
    verify_gap(pipeline, snapshot.chunks.records->as_stored(), gaps[i]);
  });
}

void verify_records(Pipeline& pipeline, Snapshot& snapshot, const std::vector<Extent>& records) {
  pipeline.for_each(records.size(), [&](std::size_t i) {
    pipeline.monitor().gauges().plain_bytes +=
        pipeline.read_chunk(*snapshot.chunks.records, records[i]).size();
  });
}

}  // namespace

void verify_unneeded_records(Pipeline& pipeline, Snapshot& snapshot) {
  verify_around(pipeline, snapshot, needed_records(snapshot));
}

void verify_gpu_state(Pipeline& pipeline, Snapshot& snapshot) {
  verify_records(pipeline, snapshot, needed_records(snapshot, [](StreamKind kind) {
                   return kind == StreamKind::kGpuImage || kind == StreamKind::kDeviceMemory;
                 }));
}

void verify_snapshot(Pipeline& pipeline, Snapshot& snapshot) {
  const std::vector<Extent> records = needed_records(snapshot);
  std::uint64_t total = 0;
  for (const Extent& record : records) total += record.length;
  pipeline.monitor().expect(total);
  verify_records(pipeline, snapshot, records);
  verify_around(pipeline, snapshot, records);
}

}  // namespace ckpt
