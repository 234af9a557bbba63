#pragma once

#include <sys/types.h>

#include <optional>
#include <vector>

#include "core/agent/protocol.h"
#include "core/base/file.h"

namespace ckpt {

/// The agent that this release loads into jobs.
Bytes agent_library();

/// What an agent of any release says of itself.
struct AgentStatus {
  bool armed = false;
  bool copying = false;
  std::string snapshot_id;
  std::uint64_t chunk_count = 0;
  pid_t driver_thread = 0;
  std::uint64_t image_bytes = 0;
  std::uint64_t kept_bytes = 0;  ///< RAM that it keeps for the next image.
  bool diverted = false;         ///< The image's bytes are not in the job.
};

/// ckpt's handle on the agent in one process. It owns nothing there: the agent stays, armed or
/// not, when this goes, since it may have the job's only state.
class AgentLink {
 public:
  /// The agent that is in charge of the process, if any. Does not touch the process.
  static std::optional<AgentLink> find(pid_t pid);
  /// Makes sure that an agent we can talk to is in charge: loads ours, on the driver's thread, and
  /// has it take over from any other that is not in the middle of a transfer.
  static AgentLink attach(pid_t pid, pid_t driver_thread);

  AgentStatus status() const;
  bool is_attached() const { return thread_ != 0; }

  /// These need a link from attach().
  void send(agent::Request request) const;
  /// Empty unless a ring is armed.
  UniqueFd ring_memory() const;
  UniqueFd rescue_memory() const;

 private:
  AgentLink(pid_t pid, std::uint64_t base, std::string file, std::uint64_t handover);
  static std::vector<AgentLink> all_in(pid_t pid);
  static void load(pid_t pid, pid_t driver_thread);
  agent::Handover handover() const;
  std::uint64_t symbol(const char* name) const;
  UniqueFd descriptor(std::int32_t agent::Descriptors::*which) const;

  pid_t pid_;
  std::uint64_t base_;
  std::string file_;
  std::uint64_t handover_;
  pid_t thread_ = 0;
};

}  // namespace ckpt
