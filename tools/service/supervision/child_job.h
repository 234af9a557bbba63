#pragma once

#include <csignal>
#include <set>

#include "core/policy/supervisor/surroundings.h"
#include "tools/service/supervision/children.h"

namespace ckpt::service {

/// A command that is about to become a job.
struct Command {
  std::vector<std::string> words;
  /// Makes the calling process the command, or ends it with a shell's status for that failure.
  std::function<void()> execute;
  /// If set, it runs at each wake of the supervisor, and must not block.
  std::function<void()> meanwhile;
};

/// A job that runs below this process, in a session of its own, with this process's streams. Its
/// top process is the reaper of core/reaper, unless another command has saved it first.
class ChildJob final : public supervisor::Ward {
 public:
  /// Keeps the reference. Call it before blocking any signal, since the job gets the present mask.
  ChildJob(Children& children, Command command, int notice);

  std::vector<std::string> command() const override { return command_.words; }
  ProcessId start() override;
  ProcessId adopt(pid_t restored) override;
  void pass_notice() override { send(notice_, false); }
  int end() override;
  bool was_told_to_end(int status) const override;

  bool exists() const { return top_.pid != 0; }
  /// To the command, or to its whole process group. A job that is yet to be restored gets it then.
  void send(int signal, bool to_group);
  /// Stops the job and this process, as Ctrl-Z should, and returns when both go on.
  void stop_with_us() const;
  /// Call it at each wake.
  void look_around();

 private:
  /// Processes that come to us while the job runs are not the job's.
  void note_strangers();
  std::vector<ProcessId> leftovers() const;
  void end_leftovers(bool gently);

  Children& children_;
  const Command command_;
  const int notice_;
  sigset_t mask_{};
  ProcessId top_;
  pid_t child_ = 0;  // the top process, or the first of its PID namespace
  std::set<pid_t> strangers_;
  std::set<int> sent_;
};

}  // namespace ckpt::service
