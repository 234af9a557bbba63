#pragma once

#include <future>
#include <mutex>

#include "core/criu/page_frames.h"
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

    std::size_t writes() const { return 1 + differences.size(); }
  };

  /// Where a process's pages of a window are in RAM; 0 for one that no other process has.
  using SharedFrames = std::function<page_frames::Entries(pid_t pid, std::uint64_t address)>;
  /// Those of a frozen process. Its pages must still be in a pipe, which keeps the kernel from
  /// moving them and giving their places to others.
  static page_frames::Entries shared_frames(pid_t pid, std::uint64_t address);

  Match find(pid_t pid, const PageWindow& window, const SharedFrames& frames_of);

 private:
  std::mutex mutex_;
  std::multimap<std::uint64_t, Original> originals_;  // by address
  std::size_t differences_ = 0;
};

}  // namespace ckpt
