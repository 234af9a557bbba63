#pragma once

#include <memory>
#include <optional>

#include "core/os/procfs.h"
#include "core/os/subprocess.h"

namespace ckpt {

/// Keeps a paused process's GPU memory on the card, where that is its only state. The memory's
/// descriptors wait in the queue of a socket, which both ckpt and a small process of its own hold,
/// so that the death of either loses nothing. That process ends by itself when the queue is empty
/// and its starter has let go, or when the job has ended.
class Holder {
 public:
  /// Descriptors of the `count` allocations from `first`.
  struct Batch {
    std::uint32_t first = 0;
    std::uint32_t count = 0;
    std::vector<UniqueFd> descriptors;
  };

  /// Starts one, in the job's Shelter.
  explicit Holder(ProcessId job);
  /// One that another ckpt has started. Null if it has ended.
  static std::unique_ptr<Holder> find(ProcessId holder);
  Holder(const Holder&) = delete;
  Holder& operator=(const Holder&) = delete;
  ~Holder();

  ProcessId process() const { return id_; }
  bool is_empty() const;
  void push(const Batch& batch);
  /// Copies of the oldest batch, which stays until pop().
  std::optional<Batch> front() const;
  void pop();

 private:
  Holder(ProcessId id, UniqueFd queue) : id_(id), queue_(std::move(queue)) {}

  ProcessId id_;
  UniqueFd queue_;
  UniqueFd inlet_;
  std::optional<Subprocess> process_;
};

/// A Holder starts this program again as its process. If that is why it runs, this plays that part
/// and returns its exit status.
std::optional<int> run_as_holder();

}  // namespace ckpt
