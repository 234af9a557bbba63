#pragma once

#include <atomic>
#include <numeric>
#include <optional>

#include "core/base/error.h"
#include "core/gpu/cuda_process.h"
#include "core/tracker/chunk_order.h"
#include "core/tracker/parking/protocol.h"

namespace ckpt {

/// What a tracker has found in the job's memory. The indexes in it have been checked.
struct ChunkTable {
  std::vector<tracker::AllocationInfo> allocations;
  std::vector<tracker::ChunkInfo> chunks;

  bool is_zero(std::uint32_t chunk) const { return chunks[chunk].digest.is_zero != 0; }
  /// Its bytes are neither zeros nor those of an earlier chunk.
  bool is_original(std::uint32_t chunk) const {
    return !is_zero(chunk) && chunks[chunk].original == chunk;
  }
  std::uint32_t gpu_of(std::uint32_t chunk) const {
    return allocations[chunks[chunk].allocation].gpu;
  }
  std::vector<std::uint32_t> all() const {
    std::vector<std::uint32_t> numbers(chunks.size());
    std::iota(numbers.begin(), numbers.end(), 0);
    return numbers;
  }
  /// Orders `some` so that all the GPUs work at once.
  void alternate_gpus(std::vector<std::uint32_t>& some) const {
    tracker::alternate_gpus(some, [this](std::uint32_t chunk) { return gpu_of(chunk); });
  }
  Hash hash_of(std::uint32_t chunk) const {
    return is_zero(chunk) ? Hash() : Hash{chunks[chunk].digest.low, chunks[chunk].digest.high};
  }
  std::uint64_t bytes_of(std::uint32_t allocation) const {
    return std::uint64_t{allocations[allocation].chunks} * kChunkBytesMax;
  }
  /// The runs of chunks that are on one GPU each, which `status` names.
  std::vector<GpuUse> parts(const tracker::Status& status) const;
};

/// As NVML spells it.
std::string uuid_text(const std::array<std::uint8_t, 16>& uuid);

/// ckpt's handle on the tracker in one process. Use it from one thread at a time.
class TrackerLink {
 public:
  struct Answer {
    tracker::Reply reply;
    std::vector<UniqueFd> descriptors;
  };

  /// Nothing if the process has no tracker. Does not touch the process.
  static std::optional<TrackerLink> find(const CudaProcess& process);

  tracker::Status status() const;
  /// Nothing if the tracker cannot park.
  std::optional<parking::Condition> condition() const;
  /// See parking::Home.
  std::string home() const;
  /// As they are while the job runs, some may be just coming or going.
  std::vector<tracker::Partner> partners() const;
  /// Waits until the session of another ckpt, such as one that has died, is over.
  void wait_until_idle() const;

  /// Starts a session if there is none. Throws what the tracker reports, except for the code
  /// `expected`. Also throws once `give_up` is set, and the command may then still be under way.
  Answer call(const tracker::Request& request, std::span<const int> descriptors = {},
              std::int32_t expected = 0);
  /// For kSurvey, kSample and kDescribe.
  ChunkTable call_for_table(tracker::Command command, std::uint32_t first = 0);
  /// See Visit, which ends with the session at the latest. Any thread may call the other two. They
  /// do nothing for a process that has died.
  void begin_visit();
  bool is_visit_unwanted() const;
  void end_visit() const;

  /// Where later sessions run.
  void place_on(const cpu_set_t& cpus) { cpus_ = cpus; }
  void give_up_when(const std::atomic<bool>& give_up) { give_up_ = &give_up; }

  /// With `wait`, returns once the job has no thread or descriptor of the session's.
  void end_session(bool wait);

 private:
  TrackerLink(const CudaProcess& process, std::uint64_t base, std::uint64_t status)
      : id_(process.id), driver_thread_(process.driver_thread), base_(base), status_(status) {}
  void connect();
  template <typename Value>
  std::optional<Value> value_of(const char* symbol) const;
  std::uint64_t visit_address() const { return status_ + offsetof(tracker::Status, has_visitor); }
  Error failure_of(const tracker::Reply& reply) const;

  ProcessId id_;
  pid_t driver_thread_;
  std::uint64_t base_;
  std::uint64_t status_;
  cpu_set_t cpus_{};
  UniqueFd socket_;
  pid_t session_thread_ = 0;
  const std::atomic<bool>* give_up_ = nullptr;
};

/// What a reply says that the tracker failed at.
std::string failed_call(const tracker::Reply& reply);

/// The tracker in process `pid` has done something that it cannot.
Error tracker_error(pid_t pid, const std::string& problem);

}  // namespace ckpt
