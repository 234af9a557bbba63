#pragma once

#include "core/container/setup.h"

// The part of CRIU's RPC that container runtimes use to dump and restore.
namespace ckpt {

struct CriuRequest {
  enum class Type : std::uint8_t { kDump = 1, kRestore = 2, kNotify = 6 };

  /// Nothing if it is malformed.
  static std::optional<CriuRequest> parse(std::string_view packet);

  Type type{};
  bool is_notice_accepted = false;
  /// It asks for what only CRIU itself can do, or for something that ckpt does not know.
  bool needs_criu = false;
  bool wants_notices = false;
  bool leaves_running = false;
  pid_t pid = 0;
  int images_fd = -1;  ///< In the caller, as `work_fd` is.
  int work_fd = -1;
  int network_fd = -1;  ///< Ours.
  std::string log_name;
  std::string freezer;
  std::map<std::string, std::string> cgroup_roots;  ///< Paths by controller, which may be empty.
  ContainerSetup setup;
};

/// `problem` is empty for a success. A restore's has the `pid`.
std::string criu_reply(CriuRequest::Type type, const std::string& problem, pid_t pid);
std::string criu_notice(const std::string& step, pid_t pid);
/// The file that `podman --print-stats` needs. It has the time of the whole, and zeros for the
/// rest.
std::string criu_statistics(CriuRequest::Type type, Clock::duration took);

}  // namespace ckpt
