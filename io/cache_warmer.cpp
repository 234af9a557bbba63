#include "io/cache_warmer.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "io/pack_io.h"

namespace ckpt {
namespace {

// A deep queue holds up the small reads that the restore is waiting for, and its first checks make
// dozens of those, one after the other.
constexpr unsigned kThreadsAtFirst = 1;
constexpr unsigned kThreads = 8;
constexpr std::uint64_t kHugePage = 2 * kMiB;

template <typename Visit>
void for_each_page(RecordLocation record, Visit visit) {
  for (auto page = record.offset / kHugePage; page * kHugePage < record.offset + record.bytes;)
    visit(page++);
}

}  // namespace

// Through such a mapping the kernel reads whole huge pages. read() would get it small ones, which
// cost ten times the CPU and halve the disk's rate.
CacheWarmer::Buffered::Buffered(const PackFile& pack)
    : fd(open_file(path_through(pack.fd->get()), O_RDONLY)),
      view(Mapping::read_only(fd.get(), file_size(fd.get(), pack.path))),
      unread(view.bytes().size() / kHugePage + 1) {
  ::madvise(view.bytes().data(), view.bytes().size(), MADV_HUGEPAGE);
}

void CacheWarmer::Buffered::drop(std::uint64_t page) const {
  const MutableBytes rest = view.bytes().subspan(page * kHugePage);
  ::madvise(rest.data(), std::min(rest.size(), kHugePage), MADV_DONTNEED);
  ::posix_fadvise(fd.get(), static_cast<off_t>(page * kHugePage), kHugePage, POSIX_FADV_DONTNEED);
}

CacheWarmer::CacheWarmer(const std::vector<PackFile>& packs, std::vector<RecordLocation> records,
                         Monitor& monitor)
    : packs_(packs),
      records_(std::move(records)),
      monitor_(monitor),
      warmers_(kThreads),
      copiers_(kThreads) {
  try {
    for (const RecordLocation& record : records_) {
      is_taken_[record] = false;
      Buffered& pack = buffered_.try_emplace(record.pack, packs[record.pack]).first->second;
      if (record.offset + record.bytes > pack.view.bytes().size())
        throw damage(packs[record.pack].path, "it is cut short");
      for_each_page(record, [&](std::uint64_t page) { ++pack.unread[page]; });
    }
  } catch (const Error&) {
    is_stopping_ = true;  // direct reads then succeed, or meet the error too
  }
  add_warmers(kThreadsAtFirst);
}

void CacheWarmer::add_warmers(unsigned count) {
  for (unsigned i = 0; i < count; ++i) warmers_.post([this] { warm_all(); });
}

// Unlike touching the pages, this reports a file that has shrunk, or a failing disk, without a
// signal.
bool CacheWarmer::warm(RecordLocation location) const {
  const MutableBytes view = buffered_.at(location.pack).view.bytes();
  return ::madvise(&view[location.offset], location.bytes, MADV_POPULATE_READ) == 0;
}

void CacheWarmer::warm_all() {
  for (std::size_t i = next_++; i < records_.size() && !is_stopping_; i = next_++) {
    // Its pages may have been dropped by now. Reading them again would take half of the disk's
    // rate, and so warmers that had once been overtaken would stay behind to the end.
    if (is_taken_.at(records_[i])) continue;
    const Clock::time_point start = Clock::now();
    if (!warm(records_[i])) is_stopping_ = true;  // whoever wants that record will meet the error
    monitor_.trace().request(Stage::kStorage, "read ahead", start, records_[i].bytes);
  }
}

void CacheWarmer::read(RecordLocation location, MutableBytes into) {
  warm(location);  // in case the reader has overtaken the warmers
  const Path& path = packs_[location.pack].path;
  Buffered& pack = buffered_.at(location.pack);
  if (read_at(pack.fd.get(), location.offset, into, path) < into.size())
    throw damage(path, "it is cut short");
  for_each_page(location, [&](std::uint64_t page) {
    if (--pack.unread[page] == 0) pack.drop(page);
  });
}

bool CacheWarmer::try_read(RecordLocation location, MutableBytes into, RecordSource::Done& done) {
  const auto is_taken = is_taken_.find(location);
  if (is_stopping_ || is_taken == is_taken_.end()) return false;
  is_taken->second = true;
  if (!has_reader_.exchange(true)) add_warmers(kThreads - kThreadsAtFirst);
  ++monitor_.gauges().storage_requests;
  copiers_.post([this, location, into, done = std::move(done)] {
    const std::exception_ptr failure = thrown_by([&] { read(location, into); });
    --monitor_.gauges().storage_requests;
    monitor_.gauges().stored_bytes += location.bytes;
    done(failure);
  });
  return true;
}

}  // namespace ckpt
