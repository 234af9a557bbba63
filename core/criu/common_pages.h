#pragma once

#include <future>
#include <mutex>

#include "core/criu/pages.h"
#include "core/os/procfs.h"

namespace ckpt {

/// Finds the windows in which processes of a frozen job have the very same pages, as forked ones
/// do. One chunk then serves them all, and each writes its other pages over that. This is also how
/// a restore learns what they can share. Any thread may call it.
class CommonPages {
 public:
  /// A window that is stored whole.
  struct Original {
    pid_t pid = 0;
    PageSet pages;
    std::promise<RecordHeader> stored;
    std::shared_future<RecordHeader> header = stored.get_future().share();
  };

  struct Match {
    /// Null if the window has nothing in common with others. It lasts as long as this object.
    Original* original = nullptr;
    bool is_first = false;  ///< The caller is to store the original, and tell it so.
    std::vector<AddressRange> differences;  ///< Otherwise these, as offsets in the chunk.
  };

  explicit CommonPages(pid_t root) : root_(root) {}

  /// For a window of the process that the job knows as `inner`. Its pages must still be in a pipe,
  /// which keeps the kernel from moving them and giving their places to others.
  Match find(pid_t inner, const PageWindow& window);

 private:
  const pid_t root_;
  std::mutex mutex_;
  PidMap pids_;
  std::multimap<std::uint64_t, Original> originals_;  // by address
  std::size_t differences_ = 0;
};

}  // namespace ckpt
