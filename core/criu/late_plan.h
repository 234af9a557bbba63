#pragma once

#include <sys/types.h>

#include <cstdint>
#include <vector>

namespace ckpt {

/// How a job's host memory can wait in RAM, to be stored once the job runs again: its bulk in
/// forks, and the rest as copies. Each part is used only if it still fits when the job is frozen.
struct LatePlan {
  struct Limits {
    std::uint64_t bytes_max = 0;  ///< The most RAM that forks and copies may come to take.
    std::uint64_t set_aside = 0;  ///< What ckpt will take meanwhile, as for a snapshot in a tmpfs.
  };

  /// For a job that still runs.
  static LatePlan make(const std::vector<pid_t>& pids, const Limits& limits);

  /// Whether a fork of the process would take less time than a copy.
  static bool is_worth_forking(pid_t pid);
  /// What forks would take if the job rewrote all its memory. 0 if that might not fit now.
  std::uint64_t room_for_forks(const std::vector<pid_t>& pids) const;
  /// How much may be copied beside forks with that room, if `taken` bytes are ours already.
  std::uint64_t room_for_copies(std::uint64_t for_forks, std::uint64_t taken) const;
  /// With less free memory than this, the job needs that of the forks.
  static std::uint64_t reserve_beside(std::uint64_t for_forks);

  /// How much is expected to be stored late. If none, the job waits for all of it.
  std::uint64_t bytes = 0;
  std::uint64_t copied_bytes = 0;  ///< How much of that as copies.
  std::uint64_t claimed = 0;       ///< The RAM that others must leave free for all of that.
  Limits limits;
  std::uint64_t counted_twice = 0;  ///< Of the processes' private memory, since they share it.
};

/// The least free_memory() of any of the processes.
std::uint64_t least_free_memory(const std::vector<pid_t>& pids);

}  // namespace ckpt
