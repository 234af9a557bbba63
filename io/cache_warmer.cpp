#include "io/cache_warmer.h"

#include <fcntl.h>
#include <fmt/core.h>

#include "core/base/mapping.h"
#include "io/pack_io.h"

namespace ckpt {
namespace {

// A deeper queue would hold up the reads that the restore is waiting for.
constexpr unsigned kThreads = 6;

}  // namespace

CacheWarmer::CacheWarmer(const std::vector<PackFile>& packs, std::vector<RecordLocation> records)
    : packs_(packs), records_(std::move(records)), warmers_(kThreads), copiers_(kThreads) {
  for (const RecordLocation& record : records_) {
    const auto [entry, is_new] = buffered_.try_emplace(record.pack);
    if (!is_new) continue;
    entry->second =
        try_open(fmt::format("/proc/self/fd/{}", packs[record.pack].fd->get()), O_RDONLY);
    if (!entry->second) return;
    ::posix_fadvise(entry->second.get(), 0, 0, POSIX_FADV_RANDOM);
  }
  for (unsigned i = 0; i < kThreads; ++i) warmers_.post([this] { warm(); });
}

void CacheWarmer::read(RecordLocation location, MutableBytes into) const {
  const Path& path = packs_[location.pack].path;
  if (read_at(buffered_.at(location.pack).get(), location.offset, into, path) < into.size())
    throw damage(path, "it is cut short");
}

void CacheWarmer::warm() {
  try {
    const Mapping scratch = Mapping::anonymous(kRecordBytesMax);
    for (std::size_t i = next_++; i < records_.size() && !is_stopping_; i = next_++) {
      std::unique_lock lock(mutex_);
      const bool is_ours = is_warm_.try_emplace(records_[i], true).second;
      lock.unlock();
      if (is_ours) read(records_[i], scratch.bytes().first(records_[i].bytes));
    }
  } catch (const std::exception&) {
    is_stopping_ = true;  // whoever wants that record will meet the error
  }
}

bool CacheWarmer::try_read(RecordLocation location, MutableBytes into, RecordSource::Done& done) {
  {
    const std::lock_guard lock(mutex_);
    if (!std::exchange(is_warm_[location], false)) return false;
  }
  copiers_.post([this, location, into, done = std::move(done)] {
    std::exception_ptr failure;
    try {
      read(location, into);
    } catch (...) {
      failure = std::current_exception();
    }
    done(failure);
    ::posix_fadvise(buffered_.at(location.pack).get(), static_cast<off_t>(location.offset),
                    location.bytes, POSIX_FADV_DONTNEED);
  });
  return true;
}

}  // namespace ckpt
