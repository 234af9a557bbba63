#pragma once

#include <map>
#include <optional>

#include "core/base/units.h"
#include "core/os/procfs.h"
#include "core/tracker/parking/protocol.h"

namespace ckpt {

using BytesByGpu = std::map<parking::Uuid, std::uint64_t>;

/// The end of a tenant's socket from which orders are given. It never waits. The tenant may be
/// another user's and say anything, so its numbers are cut down to what sums can bear.
class TenantLink {
 public:
  explicit TenantLink(UniqueFd socket);

  int socket() const { return socket_.get(); }
  /// Its PID is 0 if it is outside our PID namespace.
  ProcessId process() const { return process_; }
  uid_t user() const { return user_; }

  /// Takes one report, if one is waiting.
  bool receive(Clock::time_point now);
  bool is_gone() const { return is_gone_; }
  const parking::Report& report() const { return report_; }
  const parking::Condition& condition() const { return report_.condition; }
  BytesByGpu bytes(std::uint64_t parking::GpuShare::*which) const;
  /// As of its last answer.
  const BytesByGpu& free_bytes() const { return free_bytes_; }
  Clock::time_point last_use() const { return last_use_; }
  /// Grows whenever its memory on the GPUs may have changed.
  std::uint64_t changes() const { return changes_; }

  void send(parking::Order order);
  /// Sends kWait, unless that would end a wait for memory or pile up.
  void reassure() const;
  /// To the last order, once it has come. One that has gone has nothing left to do.
  std::optional<parking::Answer> answer() const;
  bool has_finished() const { return answer() && answer() != parking::Answer::kUnderWay; }

 private:
  UniqueFd socket_;
  ProcessId process_;
  uid_t user_ = 0;
  bool is_gone_ = false;
  parking::Report report_;
  BytesByGpu free_bytes_;
  Clock::time_point last_use_;
  std::uint64_t changes_ = 0;
  std::uint32_t orders_ = 0;
};

}  // namespace ckpt
