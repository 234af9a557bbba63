#include "core/criu/page_gathering.h"

#include "core/base/error.h"

namespace ckpt {
namespace {

// The chunks that one window of addresses is made of come close together.
constexpr std::uint64_t kKeptForBytes = kChunkBytesMax;

struct Slice {
  std::uint64_t address = 0;
  std::uint64_t bytes = 0;
  std::optional<std::size_t> chunk;  // its position among those to load; nothing for zeros
  std::uint64_t skip = 0;
};

struct Gathering {
  void add(const Piece& piece, std::uint64_t address) {
    Slice& slice = slices.emplace_back(Slice{address, piece.length});
    if (piece.extent == nullptr) return;
    const auto [latest, is_new] = latest_load.try_emplace(piece.extent);
    if (is_new || address - loaded_at[latest->second] >= kKeptForBytes) {
      latest->second = chunks.size();
      chunks.push_back({piece.extent->offset, piece.extent->length, piece.extent});
      loaded_at.push_back(address);
      last_use.emplace_back();
    }
    slice.chunk = latest->second;
    slice.skip = piece.skip();
    last_use[latest->second] = slices.size() - 1;
  }

  std::vector<Slice> slices;
  std::map<const Extent*, std::size_t> latest_load;
  // By position
  std::vector<Piece> chunks;
  std::vector<std::uint64_t> loaded_at;
  std::vector<std::size_t> last_use;
};

Gathering slices_of(const std::vector<PageRun>& runs, const PiecesOfFile& pieces_of) {
  Gathering gathering;
  std::map<std::uint64_t, std::vector<Piece>> files;
  for (const PageRun& run : runs) {
    if (!files.contains(run.file)) files[run.file] = pieces_of(pages_file(run.file));
    const std::vector<Piece>& pieces = files[run.file];
    auto piece = std::ranges::partition_point(
        pieces, [&](const Piece& one) { return one.offset + one.length <= run.offset; });
    for (std::uint64_t at = run.offset; at < run.offset + run.bytes; ++piece) {
      if (piece == pieces.end()) throw short_pages_file(pages_file(run.file));
      const std::uint64_t end = std::min(piece->offset + piece->length, run.offset + run.bytes);
      gathering.add({at, end - at, piece->extent}, run.address + (at - run.offset));
      at = end;
    }
  }
  return gathering;
}

}  // namespace

Error short_pages_file(const std::string& name) {
  return damage(name + " in the snapshot", "it is shorter than its pagemap says");
}

void gather_pages(Pipeline& pipeline, RecordSource& source, const std::vector<PageRun>& runs,
                  const PiecesOfFile& pieces_of, std::size_t window_bytes, unsigned slots,
                  const Consumer& consume) {
  const Gathering gathering = slices_of(runs, pieces_of);
  std::map<std::size_t, std::vector<std::byte>> kept;
  std::size_t next = 0;
  std::size_t arrived = 0;
  const auto pass_on = [&](Bytes newest) {
    for (; next < gathering.slices.size(); ++next) {
      const auto& [address, bytes, chunk, skip] = gathering.slices[next];
      for (std::uint64_t at = 0; !chunk && at < bytes; at += kChunkBytesMax)
        consume(address + at, zero_chunk().first(std::min(kChunkBytesMax, bytes - at)));
      if (!chunk) continue;
      if (*chunk >= arrived) return;
      consume(address, (*chunk + 1 == arrived ? newest : kept.at(*chunk)).subspan(skip, bytes));
      if (gathering.last_use[*chunk] == next) kept.erase(*chunk);
    }
  };
  pass_on({});
  StreamLoader loader(pipeline, source, gathering.chunks, window_bytes);
  load_in_order(loader, slots, [&](std::uint64_t /*offset*/, Bytes chunk) {
    const std::size_t position = arrived++;
    pass_on(chunk);
    if (gathering.last_use[position] >= next) kept[position].assign(chunk.begin(), chunk.end());
  });
}

}  // namespace ckpt
