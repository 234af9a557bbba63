#pragma once

#include <map>

#include "core/base/mapping.h"
#include "core/pipeline/monitor.h"
#include "core/pipeline/records.h"
#include "core/pipeline/worker_pool.h"

namespace ckpt {

struct PackFile;

/// Reads records into the page cache before they are wanted, and hands them out from there. The
/// kernel can take that memory back at any time, so it needs no budget. Thread-safe.
class CacheWarmer {
 public:
  /// Starts at once, on `records` in their order. `packs` must outlive this.
  CacheWarmer(const std::vector<PackFile>& packs, std::vector<RecordLocation> records,
              Monitor& monitor);
  ~CacheWarmer() { is_stopping_ = true; }

  /// If the record is one of those, takes `done` and does as RecordSource::read. Otherwise, or if
  /// this kernel cannot warm them, returns false and leaves that record to the caller.
  bool try_read(RecordLocation location, MutableBytes into, RecordSource::Done& done);

 private:
  /// A pack without direct I/O.
  struct Buffered {
    explicit Buffered(const PackFile& pack);
    /// Takes a huge page out of the cache, so that it does not push out what others need.
    void drop(std::uint64_t page) const;

    UniqueFd fd;
    Mapping view;
    std::vector<std::atomic<int>> unread;  ///< For each huge page, the records that touch it.
  };

  void add_warmers(unsigned count);
  void warm_all();
  bool warm(RecordLocation location) const;
  void read(RecordLocation location, MutableBytes into);

  const std::vector<PackFile>& packs_;
  const std::vector<RecordLocation> records_;
  std::map<RecordLocation, std::atomic<bool>> is_taken_;  ///< By the reader, for each of those.
  Monitor& monitor_;
  std::map<std::uint32_t, Buffered> buffered_;
  std::atomic<std::size_t> next_ = 0;
  std::atomic<bool> is_stopping_ = false;
  std::atomic<bool> has_reader_ = false;
  WorkerPool warmers_;
  WorkerPool copiers_;
};

}  // namespace ckpt
