#pragma once

#include <unistd.h>

#include <utility>

#include "core/tracker/gpus.h"

// The resources that the tracker holds for the length of a command or a session.
namespace ckpt::tracker {

/// One that a child of fork does not keep: it could pin the job's old GPU memory for good.
class Descriptor {
 public:
  explicit Descriptor(int fd);
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  ~Descriptor() { close(); }

  /// For such a child.
  static void close_all();

  int get() const { return fd_; }
  void close();

 private:
  int fd_;
};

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

  /// Call it once.
  Failure open(int fd, std::uint64_t bytes, int gpu);
  Address address() const { return address_; }

 private:
  Handle handle_ = 0;
  Address address_ = 0;
  std::uint64_t bytes_ = 0;
  bool is_mapped_ = false;
};

/// Each thread of the tracker's calls this before it calls the driver.
void adopt_this_thread();

}  // namespace ckpt::tracker
