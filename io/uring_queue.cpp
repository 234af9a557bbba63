#include <liburing.h>
#include <poll.h>
#include <sys/eventfd.h>

#include <cerrno>
#include <deque>
#include <list>
#include <mutex>
#include <thread>

#include "core/base/file.h"
#include "core/base/log.h"
#include "core/base/units.h"
#include "io/io_queue.h"

namespace ckpt {
namespace {

constexpr unsigned kQueueDepth = 64;
// Pinning touches every buffer, which takes longer than a small snapshot does to write.
constexpr std::uint64_t kBytesBeforePinning = 64 * kMiB;

// One thread owns the ring: the kernel cancels a thread's requests when it exits, and interrupts
// it for their completions.
class UringQueue final : public IoQueue {
 public:
  UringQueue(const io_uring& ring, UniqueFd wake, MutableBytes registered)
      : ring_(ring), wake_(std::move(wake)), to_register_(registered), thread_([this] { run(); }) {}

  ~UringQueue() override {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    ::eventfd_write(wake_.get(), 1);
    thread_.join();
    io_uring_queue_exit(&ring_);
  }

  void submit(IoRequest request) override {
    const std::lock_guard lock(mutex_);
    waiting_.push_back(std::move(request));
    ::eventfd_write(wake_.get(), 1);
  }

 private:
  void run() {
    watch_for_requests();
    while (admit_waiting()) {
      // On EINTR, EAGAIN and EBUSY the entries stay queued, and reaping makes room for them.
      io_uring_submit_and_wait(&ring_, 1);
      io_uring_cqe* completion = nullptr;
      while (io_uring_peek_cqe(&ring_, &completion) == 0) {
        auto* request = static_cast<IoRequest*>(io_uring_cqe_get_data(completion));
        const int result = completion->res;
        io_uring_cqe_seen(&ring_, completion);
        if (request == nullptr) {
          // Before Linux 5.13 this waits for every request, so the poll must not be among them.
          if (asked_bytes_ > kBytesBeforePinning && !to_register_.empty()) register_buffers();
          watch_for_requests();
        } else if (request->complete(result)) {
          in_flight_.remove_if([&](const IoRequest& other) { return &other == request; });
        } else {
          prepare(*request);
        }
      }
    }
  }

  void register_buffers() {
    registered_ = std::exchange(to_register_, {});
    const iovec region{registered_.data(), registered_.size()};
    if (io_uring_register_buffers(&ring_, &region, 1) != 0) {
      log::detail("io_uring may not pin the buffers (RLIMIT_MEMLOCK); going on without");
      registered_ = {};
    }
  }

  void watch_for_requests() {
    eventfd_t count = 0;
    ::eventfd_read(wake_.get(), &count);
    io_uring_sqe* entry = io_uring_get_sqe(&ring_);
    io_uring_prep_poll_add(entry, wake_.get(), POLLIN);
    io_uring_sqe_set_data(entry, nullptr);
  }

  // False when it is time to stop.
  bool admit_waiting() {
    const std::lock_guard lock(mutex_);
    for (; !waiting_.empty() && in_flight_.size() < kQueueDepth; waiting_.pop_front()) {
      prepare(in_flight_.emplace_back(std::move(waiting_.front())));
    }
    return !stopping_ || !in_flight_.empty();
  }

  void prepare(IoRequest& request) {
    io_uring_sqe* entry = io_uring_get_sqe(&ring_);
    std::byte* data = request.bytes.data();
    const auto size = static_cast<unsigned>(request.bytes.size());
    asked_bytes_ += size;
    const bool fixed = !registered_.empty() && data >= registered_.data() &&
                       data + size <= registered_.data() + registered_.size();
    const int fixed_operation = request.is_write ? IORING_OP_WRITE_FIXED : IORING_OP_READ_FIXED;
    const int plain_operation = request.is_write ? IORING_OP_WRITE : IORING_OP_READ;
    io_uring_prep_rw(fixed ? fixed_operation : plain_operation, entry, request.fd, data, size,
                     request.offset);
    io_uring_sqe_set_data(entry, &request);
  }

  io_uring ring_;
  UniqueFd wake_;
  MutableBytes to_register_;
  MutableBytes registered_;
  std::uint64_t asked_bytes_ = 0;
  std::list<IoRequest> in_flight_;
  std::mutex mutex_;
  std::deque<IoRequest> waiting_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<IoQueue> make_uring_queue(MutableBytes registered) {
  UniqueFd wake(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!wake) return nullptr;
  io_uring ring{};
  // Room for every request in flight and the poll on `wake`, so that getting an entry cannot fail.
  if (const int result = io_uring_queue_init(2 * kQueueDepth, &ring, 0); result < 0) {
    errno = -result;
    return nullptr;
  }
  // This feature came with Linux 5.6, as did IORING_OP_READ and IORING_OP_WRITE.
  if ((ring.features & IORING_FEAT_RW_CUR_POS) == 0) {
    io_uring_queue_exit(&ring);
    errno = ENOSYS;
    return nullptr;
  }
  return std::make_unique<UringQueue>(ring, std::move(wake), registered);
}

}  // namespace ckpt
