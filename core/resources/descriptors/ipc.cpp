// System V and POSIX IPC, whose state belongs to the host and not to the job.

#include <linux/kcmp.h>
#include <sched.h>
#include <sys/sem.h>
#include <sys/statfs.h>
#include <sys/syscall.h>

#include <future>

#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace ipc {

// A process gets its list of what to undo with its first SEM_UNDO, or with its second thread.
bool has_undo_list(pid_t pid) {
  const auto differs_from_none = [pid] {
    ::unshare(CLONE_SYSVSEM);
    return ::syscall(SYS_kcmp, ::gettid(), pid, KCMP_SYSVSEM, 0, 0) > 0;
  };
  return std::async(std::launch::async, differs_from_none).get();
}

// The kernel does not show such a list. This is the ID of a set that it is likely to name.
std::optional<int> semaphores_taken_by(const ProcessStatus& process) {
  constexpr std::size_t kOperatedColumn = 8;
  const pid_t pid = process.id.pid;
  const std::uint64_t started =
      keyed_number("/proc/stat", "btime").value_or(0) +
      process.id.start_time / static_cast<std::uint64_t>(::sysconf(_SC_CLK_TCK));
  for (const std::string& line : lines_of("/proc/sysvipc/sem")) {
    const std::vector<std::string_view> columns = split(line, " ");
    if (columns.size() <= kOperatedColumn ||
        leading_number(columns[kOperatedColumn]).value_or(0) + 1 < started)
      continue;
    const auto id = static_cast<int>(leading_number(columns[1]).value_or(0));
    bool is_suspect = threads_of(pid).size() == 1;
    for (std::uint64_t i = 0; !is_suspect && i < leading_number(columns[3]); ++i)
      is_suspect = ::semctl(id, static_cast<int>(i), GETPID) == pid;
    if (is_suspect) return has_undo_list(pid) ? std::optional(id) : std::nullopt;
  }
  return std::nullopt;
}

void check_process(const SaveCheck& check, const ProcessStatus& process) {
  const pid_t pid = process.id.pid;
  // CRIU saves an IPC namespace that the job has to itself.
  if (!share_namespace(pid, ::getpid(), "ipc")) return;
  const auto is_segment = [](const MemoryRegion& region) {
    return region.path.starts_with("/SYSV") && region.path.ends_with(" (deleted)");
  };
  if (std::ranges::any_of(check.resources.maps.at(pid), is_segment)) {
    check.blockers.add({pid,
                        fmt::format("process {} has System V shared memory attached, which CRIU "
                                    "cannot dump",
                                    pid),
                        "Detach it in the job, or use shm_open in its place.",
                        ErrorId::kSysvMemory});
  }
  if (const std::optional<int> id = semaphores_taken_by(process)) {
    check.blockers.add({pid,
                        fmt::format("process {} may hold the System V semaphore {} with SEM_UNDO, "
                                    "which the kernel releases when the job is ended",
                                    pid, *id),
                        "Save the job while it does not use that semaphore.",
                        ErrorId::kSemaphoreUndo, Blocker::Weight::kDiffers});
  }
}

void check_descriptor(const SaveCheck& check, const OpenFile& file) {
  if (!is_message_queue(file)) return;
  check.blockers.add(
      undumpable(file, "the POSIX message queue " + file.target, "Close it in the job."));
}

}  // namespace ipc

bool is_message_queue(const OpenFile& file) {
  constexpr long kQueueFileSystem = 0x19800202;
  constexpr off_t kSizeOfEveryQueue = 80;
  struct statfs where {};
  return S_ISREG(file.status.st_mode) && file.status.st_size == kSizeOfEveryQueue &&
         ::statfs(proc_path(file.pid, fmt::format("fd/{}", file.fd)).c_str(), &where) == 0 &&
         where.f_type == kQueueFileSystem;
}

const Kind kIpc = {.check_process = ipc::check_process, .check_descriptor = ipc::check_descriptor};

}  // namespace ckpt::kinds
