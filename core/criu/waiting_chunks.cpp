#include "core/criu/waiting_chunks.h"

#include <cstring>

#include "core/base/wait.h"

namespace ckpt {

void WaitingChunks::keep_in(MutableBytes room) {
  const std::lock_guard lock(mutex_);
  room_ = room;
}

// Of two writes to the same place in a stream, the one with the higher number counts.
void WaitingChunks::put(const Chunk& place, std::size_t bytes, const Read& read,
                        const CommonPages::Match& match) {
  if (match.original == nullptr || match.is_first)
    return put_own(place, bytes, read, match.original);
  if (is_ready(match.original->header)) {
    refer({place, match.original});
  } else {
    const std::lock_guard lock(mutex_);
    references_.push_back({place, match.original});
  }
  if (match.differences.empty()) return;
  thread_local std::vector<std::byte> window(kPageWindowBytes);
  read(MutableBytes(window).first(match.differences.back().end));
  std::uint64_t sequence = place.sequence;
  for (const AddressRange& range : match.differences) {
    const auto copy = [&](MutableBytes into) {
      std::memcpy(into.data(), &window[range.begin], into.size());
    };
    put_own({place.stream, place.offset + range.begin, ++sequence}, range.bytes(), copy, nullptr);
  }
}

void WaitingChunks::put_own(Chunk chunk, std::size_t bytes, const Read& read,
                            CommonPages::Original* original) {
  std::unique_lock lock(mutex_);
  const bool waits = bytes <= room_.size();
  const MutableBytes buffer = (waits ? room_ : scratch_chunk()).first(bytes);
  chunk.bytes = buffer;
  if (waits) {
    room_ = room_.subspan(std::min<std::size_t>(round_up(bytes, 64), room_.size()));
    copies_.push_back({chunk, original});
  }
  lock.unlock();
  read(buffer);
  if (!waits) store({chunk, original});
}

void WaitingChunks::store(const Waiting& one) {
  const RecordHeader header = store_.store(one.chunk);
  if (one.original != nullptr) one.original->stored.set_value(header);
}

void WaitingChunks::refer(const Waiting& one) {
  RecordHeader header = one.original->header.get();
  header.stream = one.chunk.stream;
  header.offset = one.chunk.offset;
  header.sequence = one.chunk.sequence;
  store_.submit_known(header, nullptr);
}

void WaitingChunks::flush(Pipeline& pipeline) {
  const std::vector<Waiting> copies = std::exchange(copies_, {});
  pipeline.for_each(copies.size(), [&](std::size_t i) {
    store(copies[i]);
    store_.throw_if_failed();
  });
  for (const Waiting& one : std::exchange(references_, {})) refer(one);
}

}  // namespace ckpt
