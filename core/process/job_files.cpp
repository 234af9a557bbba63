#include "core/process/job_files.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <map>
#include <set>

#include "core/os/procfs.h"

namespace ckpt {

namespace {

constexpr std::string_view kDeleted = " (deleted)";
// Hashing whole libraries and models would take longer than the rest of a save.
constexpr std::size_t kSampleBytes = 32 * kKiB;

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

std::uint64_t modified_time(const struct stat& status) {
  return static_cast<std::uint64_t>(status.st_mtim.tv_sec) * 1'000'000'000 +
         static_cast<std::uint64_t>(status.st_mtim.tv_nsec);
}

Hash sample_of(const Path& path, std::uint64_t size) {
  const UniqueFd fd = try_open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY);
  if (!fd) return {};
  std::array<std::byte, kSampleBytes> sample{};
  const MutableBytes head = MutableBytes(sample).first(kSampleBytes / 2);
  const MutableBytes tail = MutableBytes(sample).last(kSampleBytes / 2);
  read_at(fd.get(), 0, head, path);
  read_at(fd.get(), minus_or_zero(size, tail.size()), tail, path);
  return hash_of(sample);
}

bool is_all_root(const Manifest& manifest) {
  return std::all_of(manifest.processes.begin(), manifest.processes.end(),
                     [](const ProcessInfo& process) { return process.uid == 0; });
}

bool is_locked(int fd) {
  struct flock whole {
    .l_type = F_RDLCK
  };
  return (::flock(fd, LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK) ||
         (::fcntl(fd, F_OFD_GETLK, &whole) == 0 && whole.l_type != F_UNLCK);
}

std::optional<std::string> change_of(const NeededFile& file, bool follows_links) {
  // A directory in /dev/shm is made along with the shared files.
  if (is_in_shared_memory(file.path)) return std::nullopt;
  if (!follows_links && !try_open_without_links(file.path, O_PATH) && errno == ELOOP) {
    return "now lies behind a symbolic link";
  }
  struct stat status {};
  if (::stat(file.path.c_str(), &status) != 0) return "is missing";
  if (file.is_directory ? !S_ISDIR(status.st_mode) : !S_ISREG(status.st_mode)) {
    return "is now another kind of file";
  }
  if ((status.st_mode & 07777U) != file.mode) {
    return fmt::format("has mode {:o} and had {:o}", status.st_mode & 07777U, file.mode);
  }
  if (file.is_directory) return std::nullopt;
  if (static_cast<std::uint64_t>(status.st_size) != file.bytes) {
    return fmt::format("has {} bytes and had {}", status.st_size, file.bytes);
  }
  if (modified_time(status) == file.modified) return std::nullopt;
  // A copy on another host has another time. The very same file has one only if it was written to.
  const bool rewritten = status.st_ino == file.inode && file.bytes > kSampleBytes;
  if (rewritten || sample_of(file.path, file.bytes) != file.sample) return "has changed";
  return std::nullopt;
}

}  // namespace

std::vector<HeldFile> find_held_files(const DescriptorTables& tables) {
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
    std::error_code gone;
    add(std::filesystem::read_symlink(proc_path(pid, "cwd"), gone), "cwd", false);
    for (const OpenFile& open : table.files) {
      HeldFile* file =
          add(open.target, fmt::format("fd/{}", open.fd), (open.flags & O_ACCMODE) != O_RDONLY);
      if (file != nullptr && open.has_write_lock) file->is_locked = true;
    }
    for (const MemoryRegion& region : memory_map_of(pid)) {
      const std::string entry = fmt::format("map_files/{:x}-{:x}", region.begin, region.end);
      // The map spells a newline as \012.
      const bool escaped = region.path.find('\\') != std::string::npos;
      add(escaped ? std::filesystem::read_symlink(proc_path(pid, entry), gone).string()
                  : region.path,
          entry, region.permissions[1] == 'w' && region.permissions[3] == 's');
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
  return without_attachments(find_held_files(read_descriptor_tables(tree)), attachments);
}

std::vector<Blocker> unreachable_files(const std::vector<HeldFile>& files) {
  std::vector<Blocker> blockers;
  for (const HeldFile& file : files) {
    if (!file.is_unlinked || file.is_shared_memory()) continue;
    blockers.push_back({file.pid,
                        fmt::format("process {} holds {}, which was deleted or replaced while it "
                                    "has another link",
                                    file.pid, file.path),
                        "Close it in the job, or delete its other links."});
  }
  return blockers;
}

std::vector<NeededFile> describe_needed_files(Pipeline& pipeline,
                                              const std::vector<HeldFile>& files) {
  std::vector<const HeldFile*> outside;
  for (const HeldFile& file : files) {
    if (!file.is_shared_memory()) outside.push_back(&file);
  }
  std::vector<NeededFile> needed(outside.size());
  pipeline.for_each(outside.size(), [&](std::size_t i) {
    const HeldFile& file = *outside[i];
    const auto size = static_cast<std::uint64_t>(file.status.st_size);
    const std::uint32_t mode = file.status.st_mode & 07777U;
    needed[i] = S_ISDIR(file.status.st_mode) ? NeededFile{file.path, true, mode}
                                             : NeededFile{file.path,
                                                          false,
                                                          mode,
                                                          size,
                                                          file.status.st_ino,
                                                          modified_time(file.status),
                                                          sample_of(file.handle, size),
                                                          file.is_written,
                                                          file.is_locked};
  });
  return needed;
}

std::vector<Blocker> unusable_files(const Manifest& manifest, bool beside_original) {
  std::vector<Blocker> blockers;
  for (const NeededFile& file : manifest.needed_files) {
    if (const std::optional<std::string> change = change_of(file, is_all_root(manifest))) {
      blockers.push_back({0, fmt::format("the job needs {}, which {}", file.path, *change),
                          "Put back what was there when the job was saved."});
    } else if (file.is_locked || (file.is_written && beside_original)) {
      const UniqueFd fd = try_open(file.path, O_RDONLY | O_NONBLOCK | O_NOCTTY);
      if (!(file.is_written && beside_original && is_in_use(fd.get())) &&
          !(file.is_locked && is_locked(fd.get())))
        continue;
      blockers.push_back(
          {0,
           fmt::format("the job {} {}, and another process has it",
                       file.is_locked ? "locks" : "writes to", file.path),
           "End that process. A job that is to be cloned should not hold such a file."});
    }
  }
  return blockers;
}

void check_restored_files(const Manifest& manifest, const std::vector<pid_t>& tree,
                          const Path& criu_directory) {
  if (is_all_root(manifest)) return;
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
                "Remove the symbolic link that leads there.");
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
