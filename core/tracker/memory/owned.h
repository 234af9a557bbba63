#pragma once

#include "core/tracker/memory/gpus.h"
#include "core/tracker/sharing/descriptor.h"

// The resources that the tracker owns for the length of a command or a session.
namespace ckpt::tracker {

/// Host memory that every GPU can read and write.
class PinnedMemory {
 public:
  PinnedMemory() = default;
  PinnedMemory(const PinnedMemory&) = delete;
  PinnedMemory& operator=(const PinnedMemory&) = delete;
  ~PinnedMemory();

  /// Maps `fd`, or private memory for -1. Call it once.
  Failure open(const Gpu& gpu, std::size_t size, int fd = -1);
  MutableBytes bytes() const { return bytes_; }
  /// Where the GPUs see it.
  Address address() const { return address_; }

 private:
  MutableBytes bytes_;
  void* context_ = nullptr;  // once it is pinned
  Address address_ = 0;
};

/// A queue of work on each GPU, which does not wait for the job's. Use it from one thread.
class Queues {
 public:
  explicit Queues(Gpus& gpus) : gpus_(gpus) {}
  Queues(const Queues&) = delete;
  Queues& operator=(const Queues&) = delete;
  /// Waits for the work, so declare it after the memory that that uses.
  ~Queues();

  Failure hash(std::uint32_t gpu, const gpu::HashCall& call);
  Failure encode(std::uint32_t gpu, const gpu::CodeCall& call);
  Failure decode(std::uint32_t gpu, const gpu::CodeCall& call);
  Failure copy(std::uint32_t gpu, Address to, Address from, std::uint64_t bytes);
  /// These two are slower, and may wait, unless the host's end is pinned.
  Failure copy_out(std::uint32_t gpu, void* to, Address from, std::uint64_t bytes);
  Failure copy_in(std::uint32_t gpu, Address to, const void* from, std::uint64_t bytes);
  /// Copies `count` words, which lie `stride` bytes apart, to consecutive ones.
  Failure gather_words(std::uint32_t gpu, Address to, Address from, std::size_t stride,
                       std::size_t count);
  Failure clear(std::uint32_t gpu, Address to, std::uint64_t bytes);
  Failure wait();

 private:
  Failure enter(std::uint32_t gpu);
  Failure launch(std::uint32_t gpu, gpu::Kernel kernel, const void* call, std::uint32_t chunks);

  Gpus& gpus_;
  std::array<void*, kGpusMax> streams_{};
};

/// The size of the payload that an encode has left at the start of `payload`.
inline std::uint32_t encoded_bytes(Bytes payload) {
  return load<std::uint32_t>(
      payload.subspan(gpu::kChunkBytes + offsetof(gpu::Plan, payload_bytes)));
}

/// Exported GPU memory, mapped at an address of its own.
class ImportedMemory {
 public:
  ImportedMemory() = default;
  ImportedMemory(const ImportedMemory&) = delete;
  ImportedMemory& operator=(const ImportedMemory&) = delete;
  ~ImportedMemory();

  /// Call one of these two, once.
  Failure open(int fd, std::uint64_t bytes, int gpu);
  /// Makes new memory, which the caller's descriptor `fd` keeps on the card when this has gone.
  Failure create(int* fd, std::uint64_t bytes, int gpu);
  Address address() const { return address_; }

 private:
  Failure map(std::uint64_t bytes, int gpu);

  Handle handle_ = 0;
  Address address_ = 0;
  std::uint64_t bytes_ = 0;
  bool is_mapped_ = false;
};

/// While it lives, the thread's calls do not invalidate a graph that the job is capturing.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver().exchange_capture_mode(&other_mode_).ignore(); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { driver().exchange_capture_mode(&other_mode_).ignore(); }

 private:
  int other_mode_ = kRelaxedCapture;
};

/// Each thread of a session calls this before it calls the driver.
void adopt_this_thread();

}  // namespace ckpt::tracker
