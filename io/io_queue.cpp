#include "io/io_queue.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "core/base/log.h"
#include "core/pipeline/worker_pool.h"

namespace ckpt {
namespace {

class SyncQueue final : public IoQueue {
 public:
  explicit SyncQueue(unsigned threads) : workers_(threads) {}

  void submit(IoRequest request) override {
    if (workers_.size() == 0) {
      perform(request);
    } else {
      workers_.post([request = std::move(request)]() mutable { perform(request); });
    }
  }

 private:
  static void perform(IoRequest& request) {
    ssize_t result = 0;
    do {
      const auto offset = static_cast<off_t>(request.offset);
      const MutableBytes bytes = request.bytes;
      result = request.is_write ? ::pwrite(request.fd, bytes.data(), bytes.size(), offset)
                                : ::pread(request.fd, bytes.data(), bytes.size(), offset);
    } while (!request.complete(result < 0 ? -errno : result));
  }

  WorkerPool workers_;
};

}  // namespace

bool turn_off_direct_io(int fd) {
  const int flags = ::fcntl(fd, F_GETFL);
  if (flags < 0 || (flags & O_DIRECT) == 0 || ::fcntl(fd, F_SETFL, flags & ~O_DIRECT) != 0)
    return false;
  log::note(kNoDirectIo);
  return true;
}

bool IoRequest::complete(long result) {
  if (result == -EINTR || result == -EAGAIN) return false;
  if (result == -EINVAL && !std::exchange(retried_buffered, true)) {
    turn_off_direct_io(fd);
    return false;
  }
  if (result > 0) {
    bytes = bytes.subspan(static_cast<std::size_t>(result));
    offset += static_cast<std::uint64_t>(result);
    if (!bytes.empty()) return false;
  }
  const int stopped_short = is_write ? EIO : ENODATA;
  std::exchange(
      done, nullptr)(result < 0 ? static_cast<int>(-result) : (bytes.empty() ? 0 : stopped_short));
  return true;
}

std::unique_ptr<IoQueue> make_sync_queue(unsigned threads) {
  return std::make_unique<SyncQueue>(threads);
}

}  // namespace ckpt
