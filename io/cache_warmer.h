#pragma once

#include <map>
#include <mutex>

#include "core/pipeline/records.h"
#include "core/pipeline/worker_pool.h"

namespace ckpt {

struct PackFile;

/// Reads records into the page cache before they are wanted, and hands them out from there. The
/// kernel can take that memory back at any time, so it needs no budget. Thread-safe.
class CacheWarmer {
 public:
  /// Starts at once, on `records` in their order. `packs` must outlive this.
  CacheWarmer(const std::vector<PackFile>& packs, std::vector<RecordLocation> records);
  ~CacheWarmer() { is_stopping_ = true; }

  /// If the record has been read or is being read, takes `done` and does as RecordSource::read.
  /// Otherwise returns false, and leaves that record to the caller.
  bool try_read(RecordLocation location, MutableBytes into, RecordSource::Done& done);

 private:
  void warm();
  void read(RecordLocation location, MutableBytes into) const;

  const std::vector<PackFile>& packs_;
  const std::vector<RecordLocation> records_;
  std::map<std::uint32_t, UniqueFd> buffered_;
  std::atomic<std::size_t> next_ = 0;
  std::atomic<bool> is_stopping_ = false;
  std::mutex mutex_;
  std::map<RecordLocation, bool> is_warm_;  // of those that either side has taken
  WorkerPool warmers_;
  WorkerPool copiers_;
};

}  // namespace ckpt
