#pragma once

#include <memory>
#include <mutex>

#include "core/pipeline/monitor.h"
#include "core/store/drafts.h"
#include "io/cache_warmer.h"
#include "io/io_queue.h"
#include "io/memory_view.h"

namespace ckpt {

enum class IoMode { kAuto, kUring, kSync };

/// An open pack.
struct PackFile {
  Path path;
  std::shared_ptr<UniqueFd> fd;
  bool in_memory = false;
  std::shared_ptr<MemoryView> view;  ///< If it is in memory.
};

/// Whether `path` lies on tmpfs or ramfs.
bool is_in_memory(const Path& path);

/// Chooses how packs are read and written, and reports their traffic. Any thread may use it.
class PackIo {
 public:
  /// Writes from `write_buffers` use io_uring's registered buffers.
  PackIo(IoMode mode, Monitor& monitor, MutableBytes write_buffers);

  /// Switches a pack on disk to O_DIRECT, or says once that its file system refuses. One that is
  /// still being written may grow to `bytes_max`.
  static PackFile adopt(Path path, UniqueFd fd, std::uint64_t bytes_max = 0);

  Monitor& monitor() const { return monitor_; }
  /// Throws if io_uring was demanded and is denied.
  void check_mode();
  /// Transfers with `pack` finish within the call.
  bool is_immediate(const PackFile& pack) const {
    return pack.in_memory && mode_ != IoMode::kUring;
  }

  /// Threads and `done` as for RecordSink and RecordSource.
  void read(const PackFile& pack, std::uint64_t offset, MutableBytes into, RecordSource::Done done);
  void write(const PackFile& pack, std::uint64_t offset, Bytes bytes, RecordSource::Done done);

  /// As read(), but waits, and throws.
  void read_now(const PackFile& pack, std::uint64_t offset, MutableBytes into);

 private:
  void transfer(const PackFile& pack, IoRequest request, RecordSource::Done done);
  IoQueue& disk_queue(bool is_write);

  const IoMode mode_;
  Monitor& monitor_;
  MutableBytes write_buffers_;
  std::unique_ptr<IoQueue> immediate_ = make_sync_queue(0);
  std::mutex mutex_;
  // Apart, so that a command that only reads does not pay for pinning the write buffers.
  std::unique_ptr<IoQueue> reads_;
  std::unique_ptr<IoQueue> writes_;
};

/// Reads records from a fixed list of packs.
class PackReader final : public RecordSource {
 public:
  PackReader(PackIo& io, std::vector<PackFile> packs);

  void read(RecordLocation location, MutableBytes into, Done done) override;
  void expect(std::vector<RecordLocation>&& records) override;
  bool is_immediate() const override { return immediate_; }
  std::string pack_name(std::uint32_t pack) const override { return packs_.at(pack).path; }

 private:
  PackIo& io_;
  std::vector<PackFile> packs_;
  bool immediate_ = true;
  std::optional<CacheWarmer> warmer_;
};

}  // namespace ckpt
