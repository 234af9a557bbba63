#include "core/resources/files/job_files.h"

#include <fcntl.h>
#include <fmt/core.h>

#include <cerrno>
#include <csignal>
#include <map>
#include <set>

#include "core/os/procfs.h"

namespace ckpt {

namespace {

constexpr std::string_view kDeleted = " (deleted)";

bool is_virtual(const std::string& path) {
  const auto is_under = [&](const char* directory) { return (path + "/").starts_with(directory); };
  return !path.starts_with('/') || is_under("/proc/") || is_under("/sys/") ||
         path.starts_with("/memfd:") || path.starts_with("/SYSV") ||
         path.find("/dev/nvidia") != std::string::npos ||
         (is_under("/dev/") && !is_in_shared_memory(path));
}

std::optional<HeldFile> held_file(pid_t pid, const std::string& path, const std::string& entry) {
  HeldFile file{.pid = pid, .path = path, .handle = proc_path(pid, entry), .target = path};
  // CRIU saves the content of a file that has no name left.
  if (::stat(file.handle.c_str(), &file.status) != 0 || file.status.st_nlink == 0 ||
      !(S_ISREG(file.status.st_mode) || S_ISDIR(file.status.st_mode))) {
    return std::nullopt;
  }
  if (path.ends_with(kDeleted)) file.path.resize(path.size() - kDeleted.size());
  // NFS renames a deleted file for as long as it is open.
  file.is_unlinked = path.ends_with(kDeleted) || path.find("/.nfs") != std::string::npos;
  return file;
}

}  // namespace

UniqueFd HeldFile::open() const {
  if (lease) return copy_descriptor(lease->first, lease->second);
  return try_open(handle, O_RDONLY | O_NONBLOCK | O_NOCTTY);
}

std::vector<HeldFile> find_held_files(const DescriptorTables& tables, const MemoryMaps& maps) {
  std::vector<HeldFile> files;
  std::map<std::string, std::size_t> positions;
  for (const DescriptorTable& table : tables) {
    const pid_t pid = table.pid;
    const auto add = [&](const std::string& path, const std::string& entry,
                         bool is_written) -> HeldFile* {
      if (is_virtual(path)) return nullptr;
      if (!positions.contains(path)) {
        std::optional<HeldFile> file = held_file(pid, path, entry);
        if (!file) return nullptr;
        positions[path] = files.size();
        files.push_back(std::move(*file));
      }
      HeldFile& file = files[positions[path]];
      file.is_written = file.is_written || is_written;
      return &file;
    };
    add(link_target(proc_path(pid, "cwd")), "cwd", false);
    for (const OpenFile& open : table.files) {
      HeldFile* file =
          add(open.target, fmt::format("fd/{}", open.fd), (open.flags & O_ACCMODE) != O_RDONLY);
      if (file != nullptr && open.has_write_lock()) file->is_locked = true;
      if (file != nullptr && open.has_write_lease()) file->lease = {pid, open.fd};
    }
    for (const MemoryRegion& region : maps.at(pid)) {
      const std::string entry = fmt::format("map_files/{:x}-{:x}", region.begin, region.end);
      // The map spells a newline as \012.
      const bool escaped = region.path.find('\\') != std::string::npos;
      const bool is_stored_to = region.permissions[1] == 'w' && region.permissions[3] == 's';
      HeldFile* file = add(escaped ? link_target(proc_path(pid, entry)).string() : region.path,
                           entry, is_stored_to);
      if (file != nullptr && is_stored_to) file->is_stored_to = true;
    }
  }

  return files;
}

std::vector<HeldFile> without_attachments(std::vector<HeldFile> files,
                                          const std::vector<Attachment>& attachments) {
  std::set<std::string> attached;
  for (const Attachment& attachment : attachments) attached.insert(attachment.id);
  std::erase_if(files, [&](const HeldFile& file) { return attached.contains(file.target); });
  return files;
}

std::vector<HeldFile> find_held_files(const std::vector<pid_t>& tree,
                                      const std::vector<Attachment>& attachments) {
  return without_attachments(find_held_files(read_descriptor_tables(tree), read_memory_maps(tree)),
                             attachments);
}

std::vector<Blocker> unreachable_files(const std::vector<HeldFile>& files) {
  std::vector<Blocker> blockers;
  for (const HeldFile& file : files) {
    if (!file.is_unlinked || file.is_shared_memory()) continue;
    blockers.push_back({file.pid,
                        fmt::format("process {} holds {}, which was deleted or replaced while it "
                                    "has another link",
                                    file.pid, file.path),
                        "Close it in the job, or delete its other links.", ErrorId::kUndumpable});
  }
  return blockers;
}

void check_restored_files(const Manifest& manifest, const std::vector<pid_t>& tree,
                          const Path& criu_directory) {
  if (manifest.is_all_root()) return;
  std::set<Path> expected = {"/"};
  for (const NeededFile& file : manifest.needed_files) expected.insert(file.path);
  for (const SharedFile& file : manifest.shared_files)
    expected.insert(file.names.begin(), file.names.end());

  for (const HeldFile& file : find_held_files(tree, manifest.attachments)) {
    // CRIU makes a deleted file anew, and deletes it again.
    if (expected.contains(file.path) || file.is_unlinked ||
        file.path.starts_with(criu_directory.native())) {
      continue;
    }
    throw Error(Outcome::kUndone,
                fmt::format("the job was given {}, which it did not have", file.path),
                "Remove the symbolic link that leads there.", ErrorId::kFileMissing);
  }
}

// The kernel grants a write lease only on a file that nobody else has open or mapped.
bool is_in_use(int fd) {
  ::fcntl(fd, F_SETSIG, SIGURG);  // in place of SIGIO, which would end us
  const bool refused = ::fcntl(fd, F_SETLEASE, F_WRLCK) != 0 && errno == EAGAIN;
  ::fcntl(fd, F_SETLEASE, F_UNLCK);
  return refused;
}

}  // namespace ckpt
