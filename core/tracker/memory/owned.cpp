#include "core/tracker/memory/owned.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "core/tracker/hooks/gate.h"

namespace ckpt::tracker {

PinnedMemory::~PinnedMemory() {
  if (context_ != nullptr && !driver().set_context(context_))
    driver().unpin(bytes_.data()).ignore();
  if (!bytes_.empty()) ::munmap(bytes_.data(), bytes_.size());
}

Failure PinnedMemory::open(const Gpu& gpu, std::size_t size, int fd) {
  const int flags = fd >= 0 ? MAP_SHARED | MAP_POPULATE : MAP_PRIVATE | MAP_ANONYMOUS;
  if (fd < 0) size = round_up(size, gpu::kChunkBytes);
  void* mapped = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, fd, 0);
  if (mapped == MAP_FAILED) return {kNoHostResources, "mmap"};
  bytes_ = {static_cast<std::byte*>(mapped), size};
  ::madvise(mapped, size, MADV_DONTFORK);
  ::madvise(mapped, size, MADV_HUGEPAGE);
  CKPT_TRY(driver().set_context(gpu.context));
  CKPT_TRY(driver().pin(mapped, size, kForEveryGpu));
  context_ = gpu.context;
  return driver().pinned_address(&address_, mapped, 0);
}

Queues::~Queues() {
  wait().ignore();
  for (std::uint32_t gpu = 0; gpu < kGpusMax; ++gpu) {
    if (streams_[gpu] != nullptr && !enter(gpu)) driver().destroy_stream(streams_[gpu]).ignore();
  }
}

Failure Queues::enter(std::uint32_t gpu) {
  constexpr unsigned kNonBlocking = 1;
  CKPT_TRY(driver().set_context(gpus_[gpu].context));
  return streams_[gpu] != nullptr ? Failure()
                                  : driver().create_stream(&streams_[gpu], kNonBlocking);
}

Failure Queues::launch(std::uint32_t gpu, gpu::Kernel kernel, const void* call,
                       std::uint32_t chunks) {
  CKPT_TRY(enter(gpu));
  const gpu::Launch shape = gpu::launch_of(kernel, chunks);
  void* argument = const_cast<void*>(call);
  return driver().launch(gpus_[gpu].kernels[static_cast<std::size_t>(kernel)], shape.blocks, 1, 1,
                         shape.threads, 1, 1, 0, streams_[gpu], &argument, nullptr);
}

Failure Queues::hash(std::uint32_t gpu, const gpu::HashCall& call) {
  return launch(gpu, gpu::Kernel::kHash, &call, call.count);
}

Failure Queues::encode(std::uint32_t gpu, const gpu::CodeCall& call) {
  if (call.compress != 0) {
    CKPT_TRY(launch(gpu, gpu::Kernel::kPlan, &call, call.count));
  }
  return launch(gpu, gpu::Kernel::kEncode, &call, call.count);
}

Failure Queues::decode(std::uint32_t gpu, const gpu::CodeCall& call) {
  return launch(gpu, gpu::Kernel::kDecode, &call, call.count);
}

Failure Queues::copy(std::uint32_t gpu, Address to, Address from, std::uint64_t bytes) {
  CKPT_TRY(enter(gpu));
  return driver().copy(to, from, bytes, streams_[gpu]);
}

Failure Queues::copy_out(std::uint32_t gpu, void* to, Address from, std::uint64_t bytes) {
  CKPT_TRY(enter(gpu));
  return driver().queue_copy_out(to, from, bytes, streams_[gpu]);
}

Failure Queues::copy_in(std::uint32_t gpu, Address to, const void* from, std::uint64_t bytes) {
  CKPT_TRY(enter(gpu));
  return driver().copy_in(to, from, bytes, streams_[gpu]);
}

Failure Queues::gather_words(std::uint32_t gpu, Address to, Address from, std::size_t stride,
                             std::size_t count) {
  constexpr int kAnyMemory = 4;
  constexpr std::size_t kWord = sizeof(std::uint32_t);
  const Copy3d box{{.memory_type = kAnyMemory, .address = from, .pitch = stride, .height = count},
                   {.memory_type = kAnyMemory, .address = to, .pitch = kWord, .height = count},
                   kWord,
                   count,
                   1};
  CKPT_TRY(enter(gpu));
  return driver().copy_box(&box, streams_[gpu]);
}

Failure Queues::clear(std::uint32_t gpu, Address to, std::uint64_t bytes) {
  CKPT_TRY(enter(gpu));
  return driver().fill_words(to, 0, bytes / 4, streams_[gpu]);
}

Failure Queues::wait() {
  for (std::uint32_t gpu = 0; gpu < kGpusMax; ++gpu) {
    if (streams_[gpu] == nullptr) continue;
    CKPT_TRY(enter(gpu));
    CKPT_TRY(driver().wait_for_stream(streams_[gpu]));
  }
  return {};
}

ImportedMemory::~ImportedMemory() {
  if (is_mapped_) driver().unmap(address_, bytes_).ignore();
  if (address_ != 0) driver().unreserve(address_, bytes_).ignore();
  if (handle_ != 0) driver().release(handle_).ignore();
}

Failure ImportedMemory::open(int fd, std::uint64_t bytes, int gpu) {
  CKPT_TRY(driver().import_handle(&handle_, fd, kPosixDescriptor));
  return map(bytes, gpu);
}

Failure ImportedMemory::create(int* fd, std::uint64_t bytes, int gpu) {
  const Properties properties{.handle_types = kPosixDescriptor, .gpu = gpu};
  CKPT_TRY(driver().create(&handle_, bytes, &properties, 0));
  CKPT_TRY(map(bytes, gpu));
  CKPT_TRY(driver().export_handle(fd, handle_, kPosixDescriptor, 0));
  ::fcntl(*fd, F_SETFD, FD_CLOEXEC);
  return {};
}

Failure ImportedMemory::map(std::uint64_t bytes, int gpu) {
  bytes_ = bytes;
  CKPT_TRY(driver().reserve(&address_, bytes, gpu::kChunkBytes, 0, 0));
  CKPT_TRY(driver().map(address_, bytes, 0, handle_, 0));
  is_mapped_ = true;
  const Access access{.gpu = gpu};
  return driver().set_access(address_, bytes, &access, 1);
}

void adopt_this_thread() {
  Gate::exempt_this_thread();
  // Otherwise our calls would invalidate a graph that the job is capturing.
  int relaxed = kRelaxedCapture;
  driver().exchange_capture_mode(&relaxed).ignore();
}

}  // namespace ckpt::tracker
