// Open files that CRIU cannot dump, cannot restore, or would restore as something else.

#include "core/resources/remade_files/remade_files.h"

#include <sched.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <cerrno>

#include "core/base/log.h"
#include "core/os/cgroups.h"
#include "core/os/remote_descriptor.h"
#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace remade_files {

using enum RemadeFile::Kind;

// CRIU opens a process's files before its other threads exist.
bool is_of_later_thread(const std::string& path, const JobResources& resources) {
  const std::vector<std::string_view> parts = split(path, "/");
  if (parts.size() < 2 || parts[0] != "proc") return false;
  const auto id = leading_number(parts.size() > 3 && parts[2] == "task" ? parts[3] : parts[1]);
  return id && std::ranges::any_of(resources.tree, [&](pid_t pid) {
           const pid_t thread = thread_by_inner_id(pid, static_cast<pid_t>(*id));
           return thread != 0 && thread != pid;
         });
}

// The process that a path in /proc is about, or 0.
pid_t subject_of(const std::string& path) {
  constexpr std::string_view kProc = "/proc/";
  return static_cast<pid_t>(
      path.starts_with(kProc) ? leading_number(path.substr(kProc.size())).value_or(0) : 0);
}

// By the time of the restore that process may have ended, and another may have its PID.
// Its status is blank if it has ended already.
std::optional<ProcessStatus> outsider_behind(const OpenFile& file, const JobResources& resources) {
  const pid_t subject = subject_of(file.target);
  if (subject <= 1 || !S_ISREG(file.status.st_mode) || resources.is_container ||
      std::ranges::count(resources.tree, subject, inner_id) > 0)
    return std::nullopt;
  if (stat_of(proc_path(file.pid, "root" + file.target)).st_mode == 0) return ProcessStatus();
  return share_namespace(file.pid, ::getpid(), "pid") ? process_status(subject) : std::nullopt;
}

// The directory of the process's cgroup in the hierarchy that has `path`; empty if none does.
Path cgroup_around(const std::string& path, pid_t pid) {
  for (const Cgroup& cgroup : Cgroup::all_of(pid)) {
    if (!cgroup.directory.empty() && lies_within(path, cgroup.top.native()))
      return cgroup.directory;
  }
  return {};
}

// Go keeps its CPU quota open. A restored job is in another cgroup, and the old one may be gone.
std::optional<RemadeFile::Kind> as_cgroup_file(const OpenFile& file,
                                               const JobResources& resources) {
  if (resources.is_container || !file.target.starts_with("/sys/fs/cgroup/") ||
      !S_ISREG(file.status.st_mode) || can_write(file.flags))
    return std::nullopt;
  const Path own = cgroup_around(file.target, file.pid);
  const Path directory = Path(file.target).parent_path();
  if (!lies_within(own.native(), directory.native())) return std::nullopt;
  return own == directory ? kOwnCgroupFile : kUpperCgroupFile;
}

// Of the mounts that CRIU will see. A process that has changed its root lists only some.
std::set<std::uint64_t> mounts_around(pid_t root) {
  const pid_t witness = share_namespace(root, ::getpid(), "mnt") ? ::getpid() : root;
  std::set<std::uint64_t> ids;
  for (const std::string& line : lines_of(proc_path(witness, "mountinfo")))
    ids.insert(leading_number(line).value_or(0));
  return ids;
}

// Whether it is opened by its path, as opposed to made from what CRIU has saved of it.
bool needs_mount(const OpenFile& file) {
  if (!file.target.starts_with('/') || file.number("mnt_id") == 0) return false;
  if (S_ISCHR(file.status.st_mode)) return is_memory_device(file.status);
  return file.status.st_nlink > 0;
}

// Where the job can open the file again, or nothing. The name of a device such as /dev/null loses
// its start when its mount goes.
std::string path_to_reopen(const OpenFile& file) {
  const bool is_device = S_ISCHR(file.status.st_mode);
  const std::string path = is_device ? "/dev" / Path(file.target).filename() : Path(file.target);
  struct stat here {};
  if (::stat((proc_path(file.pid, "root").native() + path).c_str(), &here) != 0) return "";
  const bool is_same =
      is_device ? here.st_rdev == file.status.st_rdev : inode_of(here) == inode_of(file.status);
  return is_same ? path : "";
}

// As descriptors with the number AT_FDCWD, since CRIU opens them by their paths too.
std::vector<OpenFile> working_directories_of(const JobResources& resources) {
  std::vector<OpenFile> found;
  for (const pid_t pid : resources.is_container ? std::vector<pid_t>() : resources.tree) {
    const Path link = proc_path(pid, "cwd");
    struct statx where {};
    if (::statx(AT_FDCWD, link.c_str(), 0, STATX_MNT_ID, &where) != 0 ||
        (where.stx_mask & STATX_MNT_ID) == 0)
      continue;
    found.push_back({AT_FDCWD, O_RDONLY, link_target(link),
                     fmt::format("mnt_id:\t{}\n", where.stx_mnt_id), stat_of(link), pid});
  }
  return found;
}

void find(JobResources& resources) {
  const std::set<std::uint64_t> mounts = mounts_around(resources.tree[0]);
  const std::vector<OpenFile> directories = working_directories_of(resources);
  auto files = all_files(resources.descriptors);
  files.insert(files.end(), directories.begin(), directories.end());
  for (const OpenFile& file : files) {
    const auto add = [&](RemadeFile::Kind kind, std::uint64_t value, const std::string& id = "") {
      resources.remade_files.push_back(
          {kind, inner_id(file.pid), std::max(file.fd, 0), file.flags, value, file.target, id});
    };
    if (file.target == "anon_inode:[eventfd]" && file.number("eventfd-semaphore") != 0) {
      add(kSemaphore, file.number("eventfd-count", 16));
    } else if (file.fd != AT_FDCWD && is_of_later_thread(file.target, resources)) {
      add(kThreadFile, file.number("pos"));
    } else if (const auto outsider = outsider_behind(file, resources)) {
      add(kOutsiderFile, outsider->id.start_time);
    } else if (const auto kind = as_cgroup_file(file, resources)) {
      add(*kind, file.number("pos"));
      resources.remade_files.back().content = read_text(file.target).value_or("");
    } else if (needs_mount(file) && !mounts.contains(file.number("mnt_id"))) {
      if (const std::string path = path_to_reopen(file); !path.empty()) {
        add(kForeignMount, 0,
            fmt::format("file[{:x}:{:x}]", file.number("mnt_id"), file.status.st_ino));
        resources.remade_files.back().path = path;
      } else if (!is_message_queue(file)) {
        resources.off_mounts.push_back(file);
      }
    }
  }
}

void check_job(const SaveCheck& check) {
  for (const OpenFile& file : check.resources.off_mounts) {
    // One that is ending has no root directory left in which to find the file.
    if (!is_outside_containers(file.pid) || !is_viable(status_or_blank(file.pid).id)) continue;
    check.blockers.add(
        {file.pid,
         fmt::format("process {} holds {} ({}), whose file system is not "
                     "mounted there",
                     file.pid, file.target,
                     file.fd == AT_FDCWD ? "its working directory" : fmt::format("fd {}", file.fd)),
         "Mount it at that place, or have the job let go of it.", ErrorId::kFileUnmounted});
  }
}

void instruct_criu(const JobResources& resources, CriuDump::Subject& subject) {
  for (const RemadeFile& file : resources.remade_files) {
    if (file.kind == kForeignMount) subject.external.insert(file.id);
  }
}

void describe(const JobResources& resources, Manifest& manifest) {
  manifest.remade_files = resources.remade_files;
}

// Version 2 has a controller's files only down to where it is turned on.
UniqueFd open_in_cgroup(const RemadeFile& file, pid_t pid, const Namespaces& namespaces) {
  Path directory = cgroup_around(file.path, pid);
  UniqueFd found;
  namespaces.run([&] {
    if (file.kind == kUpperCgroupFile) found = try_open(file.path, file.flags);
    for (; !found && directory.has_relative_path(); directory = directory.parent_path()) {
      if (::access((directory / "cgroup.procs").c_str(), F_OK) != 0) break;
      found = try_open(directory / Path(file.path).filename(), file.flags);
    }
  });
  if (found) return found;
  log::note(fmt::format("the job's new cgroup has nothing like {}, so it reads what was there",
                        file.path));
  found = UniqueFd(::memfd_create("ckpt-cgroup-file", MFD_CLOEXEC));
  write_all(found.get(), text_bytes(file.content), "a copy of " + file.path);
  return found;
}

void finish_restore(const RestoreScope& scope, const BuiltJob& job) {
  const Manifest& manifest = scope.manifest;
  for (const RemadeFile& file : manifest.remade_files) {
    UniqueFd ours;
    if (file.kind == kThreadFile) {
      const Path path = manifest.is_container()
                            ? proc_path(job.pids.at(file.pid), "root" + file.path)
                            : Path(file.path);
      job.namespaces.run([&] { ours = open_file(path, file.flags); });
    } else if (file.kind == kOwnCgroupFile || file.kind == kUpperCgroupFile) {
      ours = open_in_cgroup(file, job.pids.at(file.pid), job.namespaces);
    } else {
      continue;
    }
    ::lseek(ours.get(), static_cast<off_t>(file.value), SEEK_SET);
    replace_descriptor(job.pids.at(file.pid), file.fd, ours.get(), (file.flags & O_CLOEXEC) != 0);
  }
}

UniqueFd make_semaphore(const RemadeFile& file) {
  UniqueFd fd(::eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC | (file.flags & O_NONBLOCK)));
  if (!fd || ::eventfd_write(fd.get(), file.value) != 0) throw os_error("make an eventfd", errno);
  return fd;
}

// Every read of it fails as that of any ended process's file does.
UniqueFd file_of_ended_process() {
  UniqueFd file = open_file("/dev/null", O_RDONLY);
  const long child = ::syscall(SYS_clone, CLONE_FILES | SIGCHLD, 0, 0, 0, 0);
  if (child == 0) {
    const long status = ::syscall(SYS_open, "/proc/self/status", O_RDONLY);
    const long result = ::syscall(SYS_dup3, status, file.get(), O_CLOEXEC);
    ::syscall(SYS_close, status);
    ::syscall(SYS_exit, result < 0 ? 1 : 0);
  }
  int status = 0;
  if (child < 0 || ::waitpid(static_cast<pid_t>(child), &status, 0) < 0 || status != 0)
    throw os_error("stand in for a process that has ended", status != 0 ? ENOENT : errno);
  return file;
}

}  // namespace remade_files

const Kind kRemadeFiles = {.find = remade_files::find,
                           .check_job = remade_files::check_job,
                           .instruct_criu = remade_files::instruct_criu,
                           .describe = remade_files::describe,
                           .finish_restore = remade_files::finish_restore};

}  // namespace ckpt::kinds

void ckpt::stand_in_for_remade_files(const Manifest& manifest, StandIns& stand_ins,
                                     std::vector<UniqueFd>& opened) {
  for (const RemadeFile& file : manifest.remade_files) {
    if (file.kind == RemadeFile::Kind::kForeignMount) {
      stand_ins.paths[file.id] = file.path;
      continue;
    }
    using namespace kinds::remade_files;
    if (file.kind != kOutsiderFile) {
      // Those that are opened later need a placeholder, which an epoll may have to watch.
      opened.push_back(make_semaphore(file));
    } else if (status_or_blank(subject_of(file.path)).id !=
               ProcessId{subject_of(file.path), file.value}) {
      opened.push_back(file_of_ended_process());
    } else {
      continue;
    }
    stand_ins.by_descriptor.push_back({file.pid, file.fd, opened.back().get()});
  }
}
