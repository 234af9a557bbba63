#pragma once

#include <sys/types.h>

#include <functional>
#include <optional>
#include <set>
#include <vector>

#include "core/base/file.h"

namespace ckpt {

/// The PID, mount and network namespaces of a job, as far as they are not ours.
class Namespaces {
 public:
  struct Plan {
    /// A PID namespace in which these are free, with a mount namespace for its /proc.
    std::set<pid_t> free_pids;
    pid_t root = 0;  ///< The job's top process, which that namespace ends with.
    /// Also an empty /dev/shm, and a network of its own unless one is named.
    bool isolated = false;
    std::optional<Path> network;
    /// Files in /dev/shm that the empty one is to show all the same.
    std::set<Path> shown;
    /// Entries of directories like /tmp to leave out. The job shares the others, but not new ones.
    std::set<Path> hidden;
    /// A new network has these IP addresses, on its loopback interface.
    std::set<std::string> addresses;
    bool own_terminals = false;  ///< An empty /dev/pts too.
  };

  /// Our own.
  Namespaces() = default;
  static Namespaces of(pid_t pid);
  /// A new PID namespace lasts as long as this object, and then as long as the job's top process.
  static Namespaces create(const Plan& plan);
  /// For a copy of the job of `original` that never runs: free `pids`, no terminals, a network in
  /// which every address is local, and an empty tmpfs at `scratch` if given. Its other mounts are
  /// the job's. A directory to be `shadowed` becomes a tmpfs that shows its present entries. All
  /// that is in them ends with this object, or with us.
  static Namespaces for_trial(pid_t original, const std::set<pid_t>& pids, const Path& scratch,
                              const Path& shadowed);

  /// Our own, but that `directory` is a mount point, as CRIU needs a container's root to be.
  static Namespaces with_mount_point(const Path& directory);

  /// The first process of a PID namespace that create() made, or 0. It is our child, passes signals
  /// on to the job's top process, and ends with that one's status.
  pid_t init() const { return init_; }
  bool has_own_mounts() const { return own_mounts_; }

  /// Runs `work` on a thread that has joined them. What it opens and starts belongs to them. It can
  /// use neither /proc/self nor relative paths, and cannot start threads.
  void run(const std::function<void()>& work) const;

 private:
  /// `enter` moves its thread to the new namespaces. With a `root` of 0 they end when we let go.
  static Namespaces start_init(pid_t root, const std::set<pid_t>& pids,
                               const std::function<void()>& enter);

  std::vector<UniqueFd> handles_;
  bool own_mounts_ = false;
  pid_t init_ = 0;
  UniqueFd init_link_;
};

/// Whether two processes are in the same namespace of a `kind` that /proc/PID/ns lists.
bool share_namespace(pid_t one, pid_t other, const std::string& kind);
/// Whether it is the first process of a PID namespace that ckpt made.
bool is_our_init(pid_t pid);
/// Whether the process sees our programs and files, so that CRIU can be run beside it.
bool is_outside_containers(pid_t pid);

/// A new network namespace, with its loopback interface up.
UniqueFd make_network();

/// Whether the calling thread's network namespace has its loopback interface up.
bool has_loopback();

/// If the kernel is about to hand out some of `pids`, makes it skip them.
void keep_pids_free(const std::set<pid_t>& pids);

/// This program is also the first process of its PID namespaces. If that is why it runs, this plays
/// that part and returns its exit status.
std::optional<int> run_as_init();

}  // namespace ckpt
