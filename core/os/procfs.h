#pragma once

#include <sys/stat.h>
#include <sys/types.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/base/file.h"

// What /proc says of other processes. They may end at any time, so nothing here throws: a process
// that is gone has no status, no threads and no mappings.
namespace ckpt {

/// A PID together with what tells its present holder from earlier and later ones.
struct ProcessId {
  pid_t pid = 0;
  std::uint64_t start_time = 0;

  bool operator==(const ProcessId&) const = default;
};

/// See json_fields.h.
template <typename Visit>
void fields(ProcessId& id, Visit visit) {
  visit("pid", id.pid);
  visit("start_time", id.start_time);
}

struct ProcessStatus {
  ProcessId id;
  char state = '?';  ///< As in ps(1): T is stopped, t stopped by a tracer, Z a zombie.
  pid_t parent = 0;
  pid_t group = 0;
  pid_t session = 0;  ///< 0 if its leader is outside our PID namespace.
  bool forked_without_exec = false;
  int stop_signal = 0;  ///< What has stopped it, until its parent has asked. Needs Linux 5.17.

  bool has_ended() const { return state == 'Z' || state == 'X'; }
};

struct MemoryRegion {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  std::string permissions;
  std::uint64_t file_offset = 0;
  std::uint64_t inode = 0;
  std::string path;  ///< With " (deleted)" after a name that is gone.
};

struct OpenFile {
  int fd = 0;
  int flags = 0;
  std::string target;  ///< A path, or a name such as "pipe:[123]".
  std::string info;    ///< Its entry in /proc/PID/fdinfo.
  struct stat status {};
  pid_t pid = 0;  ///< Whose descriptor it is.

  /// The number after `key` in `info`, or 0.
  std::uint64_t number(std::string_view key, int base = 10) const;
  bool has_write_lock() const { return info.find(" WRITE ") != std::string::npos; }
  /// Then anyone who opens the file makes the kernel signal the process, which is usually fatal.
  bool has_write_lease() const {
    return has_write_lock() && info.find(" LEASE ") != std::string::npos;
  }
};

/// From what a job's PID namespace calls its processes, to what ours does.
using PidMap = std::map<pid_t, pid_t>;

Path proc_path(pid_t pid, const std::string& entry);

/// Tells this run of this kernel from any other.
std::string boot_id();

/// Whether we are in a gVisor sandbox, whose kernel differs from Linux in ways that it cannot be
/// asked about.
bool is_under_gvisor();

std::optional<ProcessStatus> process_status(pid_t pid);
/// The same, but a process that is gone has a blank one.
ProcessStatus status_or_blank(pid_t pid);
/// Neither gone, a zombie, nor replaced by another process with its PID.
bool is_alive(ProcessId id);
/// Alive, and not already on its way out.
bool is_viable(ProcessId id);

/// The rest of the line that starts with `key` and one separator, in a file like /proc/PID/status.
std::optional<std::string> keyed_value(const Path& file, std::string_view key);
std::optional<std::uint64_t> keyed_number(const Path& file, std::string_view key, int base = 10);

std::vector<pid_t> all_processes();
std::vector<pid_t> threads_of(pid_t pid);
/// `root` and its descendants, parents before their children.
std::vector<pid_t> process_tree(pid_t root);
std::vector<std::string> command_of(pid_t pid);
/// From the environment that the process started with.
std::optional<std::string> variable_of(pid_t pid, const std::string& name);
std::vector<MemoryRegion> memory_map_of(pid_t pid);
std::vector<OpenFile> open_files_of(pid_t pid);
/// The process that traces `pid`, or 0.
pid_t tracer_of(pid_t pid);
/// What a thread's own PID namespace calls it; 0 if it is gone.
pid_t inner_id(pid_t thread);
/// The thread of `pid` that the process's own PID namespace knows as `inner`, or 0.
pid_t thread_by_inner_id(pid_t pid, pid_t inner);

/// A copy of the process's descriptor `fd`. Unlike opening /proc/PID/fd/N, this never yields more
/// access than the process has itself. Empty, with errno set, on failure.
UniqueFd copy_descriptor(pid_t pid, int fd);

/// Signals the process unless its PID has passed to another.
void send_signal(ProcessId id, int signal);

}  // namespace ckpt
