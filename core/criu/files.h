#pragma once

#include <atomic>
#include <condition_variable>

#include "core/base/thread_group.h"
#include "core/criu/late_memory.h"
#include "core/pipeline/chunk_store.h"

namespace ckpt {

/// Moves the files that CRIU writes into pipes to a ChunkStore, each on a thread of its own. Use it
/// from one thread. Destroying it closes the pipes.
class CriuFileReader {
 public:
  /// How much of forked processes' memory a reader can take from CRIU.
  static std::uint64_t left_bytes_max();

  /// `root` is the top process of the job that CRIU dumps. With `late`, which must outlive this,
  /// chunks wait there for store_late().
  CriuFileReader(Pipeline& pipeline, ChunkStore& store, pid_t root, LateMemory* late);
  ~CriuFileReader();

  void start(const std::string& name, std::uint32_t stream, UniqueFd pipe);
  /// Rethrows a reader's failure.
  void check() { readers_.reap(); }
  /// Call once CRIU has written everything, before those below.
  void expect_no_more() { count_down(); }

  /// Waits for one poll interval at most; true when kept() is complete.
  bool has_kept_all();
  /// Every file but the pages, and of a deleted file's content only the start.
  const CriuFiles& kept() const { return kept_; }

  /// Waits for one poll interval at most; true when every byte is copied out of the pipes.
  bool finish();
  /// Needs finish() to have succeeded.
  std::uint64_t size_of(std::uint32_t stream) const { return files_.at(stream).size; }
  /// After finish(), and with `late`. The job may run.
  void store_late();

 private:
  struct File {
    std::uint32_t stream = 0;
    std::uint64_t size = 0;
    std::atomic<std::uint64_t> chunks = 0;
  };
  /// Some of a file, by reference, in a pipe of its own.
  struct Part {
    std::shared_ptr<UniqueFd> pipe;
    std::size_t bytes = 0;
  };

  struct Cuts {
    pid_t process = 0;  ///< By our ID for it; 0 unless it may share pages with another.
    std::vector<PageWindow> windows;
    std::vector<std::uint64_t> offsets;  ///< Of each, once a fork's pages lie between them.
    std::uint64_t forked_bytes = 0;
  };

  void copy_and_keep(int pipe, File& file, std::vector<std::byte>& kept, std::size_t bytes_max);
  void copy_pagemap(int pipe, File& file, pid_t inner, std::vector<std::byte>& kept);
  void put_kept(File& file, Bytes bytes);
  void count_down();
  void copy_pages(int pipe, File& file, const std::string& name, bool has_fork);
  Cuts wait_for_cuts(const std::string& name);
  Part take_part(int pipe) const;
  void wait_for_room();
  void submit(const Part& part, File& file, std::uint64_t shift = 0, CommonPages::Match match = {});
  std::size_t move_bytes(int from, int to, std::size_t bytes_max) const;
  void throw_if_closed() const;

  Pipeline& pipeline_;
  ChunkStore& store_;
  const pid_t root_;
  LateMemory* const late_;
  Pipeline& workers_;
  WaitingChunks waiting_;
  PidMap pids_;
  pid_t latest_process_ = 0;
  std::map<pid_t, LateMemory::File> forked_files_;
  std::atomic<bool> closed_ = false;
  std::atomic<std::int64_t> spare_pipes_;
  std::map<std::uint32_t, File> files_;
  CriuFiles kept_;
  std::mutex mutex_;
  std::condition_variable progress_;
  std::map<std::string, Cuts> cuts_;
  CommonPages common_pages_;
  int files_to_keep_ = 1;  // those being read, and one until CRIU is done
  TaskGroup chunks_;
  ThreadGroup readers_;
};

}  // namespace ckpt
