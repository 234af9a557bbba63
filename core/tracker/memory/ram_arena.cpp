#include "core/tracker/memory/ram_arena.h"

#include <sys/mman.h>

#include <algorithm>

#include "core/format/limits.h"

namespace ckpt::tracker {
namespace {

// The rest of a stretch that no chunk fits in is wasted, about 1%.
constexpr std::uint64_t kStretchBytes = 64 * kMiB;
constexpr std::uint64_t kLineBytes = 64;

// The most that so many chunks can add.
std::uint64_t room_for(std::uint64_t chunks, unsigned threads) {
  return (chunks + chunks / 16) * kChunkBytesMax + (threads + 1) * kStretchBytes;
}

}  // namespace

bool RamArena::prepare_for(const std::vector<Hash>& wanted, unsigned threads) {
  std::map<Hash, Bytes> kept;
  for (const Hash hash : wanted) kept.insert(payloads_.extract(hash));
  payloads_ = std::move(kept);

  // An arena that has grown past this is mostly holes, and is not worth keeping.
  const std::uint64_t limit = room_for(wanted.size(), threads);
  if (end_ > limit || end_ + room_for(wanted.size() - payloads_.size(), threads) > memory_.size()) {
    clear();
    void* mapped = ::mmap(nullptr, 2 * limit, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED) return false;
    memory_ = {static_cast<std::byte*>(mapped), 2 * limit};
    ::madvise(mapped, memory_.size(), MADV_HUGEPAGE);
    // Sharing it with a forked child would make the next checkpoint copy it.
    ::madvise(mapped, memory_.size(), MADV_DONTFORK);
  }

  std::vector<Cursor> used = {{end_, end_}};
  for (const auto& [hash, payload] : payloads_) {
    const auto at = static_cast<std::uint64_t>(payload.data() - memory_.data());
    used.push_back({at, at + round_up(payload.size(), kLineBytes)});
  }
  std::ranges::sort(used, {}, &Cursor::at);
  holes_.clear();
  std::uint64_t position = 0;
  for (const Cursor& stretch : used) {
    if (position < stretch.at) holes_.push_back({position, stretch.at});
    position = stretch.end;
  }
  return true;
}

Bytes RamArena::find(Hash hash) const {
  const auto entry = payloads_.find(hash);
  return entry != payloads_.end() ? entry->second : Bytes();
}

RamArena::Cursor RamArena::take_room(std::uint64_t bytes) {
  for (; !holes_.empty(); holes_.pop_back()) {
    Cursor& hole = holes_.back();
    if (hole.end - hole.at < bytes) continue;
    const Cursor taken{hole.at, std::min(hole.end, hole.at + kStretchBytes)};
    hole.at = taken.end;
    return taken;
  }
  end_ += kStretchBytes;
  return {end_ - kStretchBytes, end_};
}

void RamArena::add(Hash hash, Bytes payload, Cursor& cursor) {
  const std::uint64_t bytes = round_up(payload.size(), kLineBytes);
  std::unique_lock lock(mutex_);
  if (cursor.end - cursor.at < bytes) cursor = take_room(bytes);
  const MutableBytes place = memory_.subspan(cursor.at, payload.size());
  cursor.at += bytes;
  payloads_.emplace(hash, place);
  lock.unlock();
  std::memcpy(place.data(), payload.data(), payload.size());
}

void RamArena::clear() {
  payloads_.clear();
  // In steps, so that the job's own mmap calls do not wait behind one long munmap.
  for (std::uint64_t at = 0; at < end_; at += kStretchBytes)
    ::madvise(memory_.data() + at, kStretchBytes, MADV_DONTNEED);
  if (!memory_.empty()) ::munmap(memory_.data(), memory_.size());
  memory_ = {};
  end_ = 0;
}

}  // namespace ckpt::tracker
