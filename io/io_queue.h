#pragma once

#include <functional>
#include <memory>

#include "core/base/bytes.h"

namespace ckpt {

inline constexpr const char* kNoDirectIo =
    "the file system refuses O_DIRECT; using the page cache, which is slower";

/// For after EINVAL. Some file systems accept O_DIRECT at open and refuse it at the first use; so
/// do all of them for the unaligned rest of a short transfer. False if it was not on.
bool turn_off_direct_io(int fd);

struct IoRequest {
  bool is_write = false;
  int fd = -1;
  std::uint64_t offset = 0;
  MutableBytes bytes;
  /// Gets 0 once all the bytes have moved, ENODATA if the file ended first, or another errno.
  /// It runs on any thread, may submit more requests, and must not throw.
  std::function<void(int error_number)> done;
  bool retried_buffered = false;

  /// Takes account of one system call's result (a count, or a negated errno). Returns false if the
  /// rest is to be tried again; otherwise `done` has run.
  bool complete(long result);
};

/// Moves bytes between memory and files. Any thread may submit. Callers bound the number of
/// requests, and must see them all complete before they destroy the queue.
class IoQueue {
 public:
  virtual ~IoQueue() = default;
  virtual void submit(IoRequest request) = 0;
};

/// On io_uring, with `registered` pinned once there is much to do, if the kernel allows it. Null,
/// with errno set, where io_uring is denied.
std::unique_ptr<IoQueue> make_uring_queue(MutableBytes registered);

/// On pread and pwrite, in `threads` threads, or within submit() if there are none.
std::unique_ptr<IoQueue> make_sync_queue(unsigned threads);

}  // namespace ckpt
