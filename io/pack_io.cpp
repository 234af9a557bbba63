#include "io/pack_io.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "core/base/log.h"
#include "core/pipeline/task_group.h"

namespace ckpt {
namespace {

constexpr unsigned kSyncThreads = 16;

bool is_memory_file_system(const struct statfs& facts) {
  return facts.f_type == TMPFS_MAGIC || facts.f_type == RAMFS_MAGIC;
}

std::string uring_denial(int error_number) {
  return "io_uring is not available (" + std::generic_category().message(error_number) +
         "; Docker's default seccomp profile and the kernel.io_uring_disabled sysctl deny it)";
}

std::exception_ptr transfer_failure(const Path& path, bool is_write, int error_number) {
  if (error_number == 0) return nullptr;
  if (error_number == ENODATA) return std::make_exception_ptr(damage(path, "it is cut short"));
  return std::make_exception_ptr(
      os_error((is_write ? "write " : "read ") + path.string(), error_number));
}

}  // namespace

bool is_in_memory(const Path& path) {
  struct statfs facts {};
  return ::statfs(path.c_str(), &facts) == 0 && is_memory_file_system(facts);
}

PackIo::PackIo(IoMode mode, Monitor& monitor, MutableBytes write_buffers)
    : mode_(mode), monitor_(monitor), write_buffers_(write_buffers) {}

PackFile PackIo::adopt(Path path, UniqueFd fd, std::uint64_t bytes_max) {
  struct statfs facts {};
  const bool in_memory = ::fstatfs(fd.get(), &facts) == 0 && is_memory_file_system(facts);
  if (!in_memory && ::fcntl(fd.get(), F_SETFL, O_DIRECT) != 0) log::note(kNoDirectIo);
  std::shared_ptr<MemoryView> view;
  if (in_memory)
    view = std::make_shared<MemoryView>(fd.get(), std::max(bytes_max, file_size(fd.get(), path)));
  return {std::move(path), std::make_shared<UniqueFd>(std::move(fd)), in_memory, std::move(view)};
}

void PackIo::check_mode() {
  if (mode_ == IoMode::kUring && !make_uring_queue({})) {
    throw Error(Outcome::kRefused, uring_denial(errno), "Use --io auto, or allow io_uring.",
                ErrorId::kNoPrivileges);
  }
}

IoQueue& PackIo::disk_queue(bool is_write) {
  const std::lock_guard lock(mutex_);
  std::unique_ptr<IoQueue>& queue = is_write ? writes_ : reads_;
  if (!queue && mode_ != IoMode::kSync) {
    queue = make_uring_queue(is_write ? write_buffers_ : MutableBytes());
    if (!queue) log::note(uring_denial(errno) + "; using threads instead");
  }
  if (!queue) queue = make_sync_queue(kSyncThreads);
  return *queue;
}

void PackIo::read(const PackFile& pack, std::uint64_t offset, MutableBytes into,
                  RecordSource::Done done) {
  transfer(pack, {.is_write = false, .offset = offset, .bytes = into}, std::move(done));
}

void PackIo::read_now(const PackFile& pack, std::uint64_t offset, MutableBytes into) {
  const Counted waiting(monitor_.gauges().waiting_for_storage);
  TaskGroup request;
  request.start();
  read(pack, offset, into, [&](const std::exception_ptr& failure) { request.finish(failure); });
  request.wait();
  request.throw_if_failed();
}

void PackIo::write(const PackFile& pack, std::uint64_t offset, Bytes bytes,
                   RecordSource::Done done) {
  const MutableBytes only_read(const_cast<std::byte*>(bytes.data()), bytes.size());
  transfer(pack, {.is_write = true, .offset = offset, .bytes = only_read}, std::move(done));
}

void PackIo::transfer(const PackFile& pack, IoRequest request, RecordSource::Done done) {
  IoQueue* queue = immediate_.get();
  try {
    if (!is_immediate(pack)) queue = &disk_queue(request.is_write);
  } catch (...) {
    done(std::current_exception());
    return;
  }
  ++monitor_.gauges().storage_requests;
  request.fd = pack.fd->get();
  request.done = [this, pack, done = std::move(done), is_write = request.is_write,
                  size = request.bytes.size(), start = Clock::now()](int error_number) {
    --monitor_.gauges().storage_requests;
    monitor_.gauges().stored_bytes += size;
    monitor_.trace().request(Stage::kStorage, is_write ? "write" : "read", start, size);
    done(transfer_failure(pack.path, is_write, error_number));
  };
  if (mode_ == IoMode::kAuto && !request.is_write && pack.view &&
      pack.view->read(request.offset, request.bytes)) {
    return request.done(0);
  }
  queue->submit(std::move(request));
}

PackReader::PackReader(PackIo& io, std::vector<PackFile> packs)
    : io_(io), packs_(std::move(packs)) {
  for (const PackFile& pack : packs_) immediate_ = immediate_ && io_.is_immediate(pack);
}

void PackReader::read(RecordLocation location, MutableBytes into, Done done) {
  if (warmer_ && warmer_->try_read(location, into, done)) return;
  io_.read(packs_[location.pack], location.offset, into, std::move(done));
}

void PackReader::expect(std::vector<RecordLocation>&& records) {
  std::erase_if(records, [&](const RecordLocation& one) { return packs_[one.pack].in_memory; });
  if (!records.empty()) warmer_.emplace(packs_, std::move(records), io_.monitor());
}

}  // namespace ckpt
