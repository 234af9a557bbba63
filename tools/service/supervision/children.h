#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <vector>

namespace ckpt::service {

/// Reaps all of this process's children, and keeps their statuses for whoever asks. Nothing else in
/// the process may wait for a child.
class Children {
 public:
  Children();

  /// For one that has just been forked.
  void expect(pid_t child) { statuses_[child].reset(); }
  /// Expects the child that is or holds a job that has just been restored, and returns it: the job
  /// itself, or the first process of its PID namespace. Either may have ended already.
  pid_t adopt(pid_t job);
  bool is_expected(pid_t child) const { return statuses_.contains(child); }
  void reap();
  /// The wait status of an expected child that has ended, which is then forgotten.
  std::optional<int> take_status(pid_t child);
  /// Zombies too.
  static std::vector<pid_t> all();

 private:
  std::map<pid_t, std::optional<int>> statuses_;
  std::optional<int> unexpected_status_;  // of the last such child
};

}  // namespace ckpt::service
