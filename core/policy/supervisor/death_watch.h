#pragma once

#include <map>

#include "core/base/units.h"
#include "core/os/procfs.h"

namespace ckpt::supervisor {

/// Notices when a process of a job ends in a way that the job cannot have wanted, although only its
/// parent is told. Before Linux 6.15 the status of one that has been reaped is lost, and so it
/// counts if a snapshot has it.
class DeathWatch {
 public:
  explicit DeathWatch(ProcessId top) : top_(top) {}

  /// Finds the job's new processes, unless it has lately. Not during a save, whose own forks of
  /// them are killed.
  void look_if_due();
  /// Finds them just before a save, which will have them all. Short-lived programs often exit with
  /// another status than 0, so that counts only for these.
  void look_before_save();

  /// One of these is readable when deaths() may have news.
  std::vector<int> descriptors() const;
  /// Those since the last call, such as "process 7 (python) was killed by SIGKILL".
  std::vector<std::string> deaths();

 private:
  struct Watched {
    ProcessId id;
    UniqueFd handle;
    std::string name;
    bool is_saved = false;
  };

  void look();

  const ProcessId top_;
  Clock::time_point look_due_;
  std::map<pid_t, Watched> watched_;
};

/// Of a process that has ended, by its pidfd. Before Linux 6.15, nothing once it has been reaped.
std::optional<int> wait_status_of(ProcessId id, int handle);

/// Such as "SIGTERM".
std::string signal_name(int signal);

}  // namespace ckpt::supervisor
