// Unix sockets whose files were renamed or linked. CRIU binds the first path; see mend_files.

#include <linux/openat2.h>
#include <sys/syscall.h>

#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace socket_files {

void check_job(const SaveCheck& check) {
  for (const JobSocket& socket : check.resources.sockets.all) {
    if (socket.has_unusable_name) {
      check.blockers.add(
          undumpable({.fd = socket.fd, .pid = socket.pid},
                     fmt::format("a socket that is no longer at {}", socket.name),
                     "Have the job close it, or keep it at a path of at most 107 bytes."));
    } else if (socket.has_unknown_link) {
      check.blockers.add(
          {socket.pid,
           fmt::format("the socket that process {} bound at {} has a link that ckpt cannot find, "
                       "and that would lead nowhere",
                       socket.pid, socket.name),
           "Keep its links in one directory, or make that one again after the restore.",
           ErrorId::kSocketLink, Blocker::Weight::kDiffers});
    }
  }
}

void describe(const JobResources& resources, Manifest& manifest) {
  for (const JobSocket& socket : resources.sockets.all) {
    if (!socket.paths.empty())
      manifest.socket_files.push_back({inner_id(socket.pid), socket.fd, socket.paths});
  }
}

// The job's user may control the path, so no part of it may be a symbolic link.
void link_as(const UniqueFd& file, pid_t pid, const Path& path) {
  const open_how how{.flags = O_PATH | O_DIRECTORY | O_CLOEXEC,
                     .resolve = RESOLVE_IN_ROOT | RESOLVE_NO_SYMLINKS};
  const UniqueFd root = open_file(proc_path(pid, "root"), O_PATH);
  const UniqueFd directory(static_cast<int>(
      ::syscall(SYS_openat2, root.get(), path.parent_path().c_str(), &how, sizeof how)));
  if (!directory) throw os_error("open the directory of the job's socket " + path.string(), errno);
  const Path place = path_through(directory.get()) / path.filename();
  if (S_ISSOCK(lstat_of(place).st_mode)) ::unlink(place.c_str());
  if (::linkat(file.get(), "", AT_FDCWD, place.c_str(), AT_EMPTY_PATH) != 0)
    throw os_error("link the job's socket as " + path.string(), errno);
}

void finish_restore(const RestoreScope& scope, const BuiltJob& job) {
  for (const auto& [inner, fd, paths] : scope.manifest.socket_files) {
    const pid_t pid = job.pids.at(inner);
    const UniqueFd file = file_of_socket(copy_descriptor(pid, fd).get());
    for (const std::string& path : std::span(paths).subspan(1)) link_as(file, pid, path);
  }
}

}  // namespace socket_files

const Kind kSocketFiles = {.check_job = socket_files::check_job,
                           .describe = socket_files::describe,
                           .finish_restore = socket_files::finish_restore};

}  // namespace ckpt::kinds
