#pragma once

#include <atomic>
#include <condition_variable>

#include "core/base/thread_group.h"
#include "core/criu/common_pages.h"
#include "core/pipeline/chunk_store.h"

namespace ckpt {

/// Moves the files that CRIU writes into pipes to a ChunkStore, each on a thread of its own. Use it
/// from one thread. Destroying it closes the pipes.
class CriuFileReader {
 public:
  /// `root` is the top process of the job that CRIU dumps.
  CriuFileReader(Pipeline& pipeline, ChunkStore& store, pid_t root);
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

 private:
  struct File {
    std::uint32_t stream = 0;
    std::uint64_t size = 0;
    std::uint64_t chunks = 0;
  };
  /// Some of a file, by reference, in a pipe of its own.
  struct Part {
    std::shared_ptr<UniqueFd> pipe;
    std::size_t bytes = 0;
  };

  struct Cuts {
    pid_t process = 0;  ///< 0 for shared memory.
    std::vector<PageWindow> windows;
  };

  void copy_and_keep(int pipe, File& file, std::vector<std::byte>& kept, std::size_t bytes_max);
  void count_down();
  void note_cuts(const std::string& name, Bytes pagemap);
  void copy_pages(int pipe, File& file, const std::string& name);
  Cuts wait_for_cuts(const std::string& name);
  Part take_part(int pipe) const;
  void wait_for_room();
  void submit(Part part, File& file, CommonPages::Original* original = nullptr);
  void submit_window(const Part& part, File& file, pid_t process, const PageWindow& window);
  std::size_t move_bytes(int from, int to, std::size_t bytes_max) const;
  void throw_if_closed() const;

  Pipeline& pipeline_;
  ChunkStore& store_;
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
