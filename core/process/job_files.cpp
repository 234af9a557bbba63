#include "core/process/job_files.h"

#include <fcntl.h>
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <set>

#include "core/process/procfs.h"

namespace ckpt {

namespace {

constexpr std::string_view kDeleted = " (deleted)";
// Hashing whole libraries and models would take longer than the rest of a save.
constexpr std::size_t kSampleBytes = 32 * kKiB;

bool is_made_up(const std::string& path) {
  const auto is_under = [&](const char* directory) { return (path + "/").starts_with(directory); };
  return !path.starts_with('/') || is_under("/proc/") || is_under("/sys/") ||
         path.starts_with("/memfd:") || path.starts_with("/SYSV") ||
         path.find("/dev/nvidia") != std::string::npos ||
         (is_under("/dev/") && !path.starts_with(kSharedMemoryDirectory));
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

std::optional<std::string> change_of(const NeededFile& file) {
  struct stat status {};
  if (::stat(file.path.c_str(), &status) != 0) return "is missing";
  if (file.is_directory ? !S_ISDIR(status.st_mode) : !S_ISREG(status.st_mode)) {
    return "is now another kind of file";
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

std::vector<HeldFile> find_held_files(const std::vector<pid_t>& tree,
                                      const std::vector<Attachment>& attachments) {
  std::set<std::string> seen;
  for (const Attachment& attachment : attachments) seen.insert(attachment.id);
  std::vector<HeldFile> files;
  for (const pid_t pid : tree) {
    const auto add = [&](const std::string& path, const std::string& entry) {
      if (is_made_up(path) || seen.contains(path)) return;
      HeldFile file{pid, path, proc_path(pid, entry)};
      // CRIU saves the content of a file that has no name left.
      if (::stat(file.handle.c_str(), &file.status) != 0 || file.status.st_nlink == 0 ||
          !(S_ISREG(file.status.st_mode) || S_ISDIR(file.status.st_mode))) {
        return;
      }
      seen.insert(path);
      if (path.ends_with(kDeleted)) file.path.resize(path.size() - kDeleted.size());
      // NFS renames a deleted file for as long as it is open.
      file.has_lost_its_name = path.ends_with(kDeleted) || path.find("/.nfs") != std::string::npos;
      files.push_back(std::move(file));
    };
    std::error_code gone;
    add(std::filesystem::read_symlink(proc_path(pid, "cwd"), gone), "cwd");
    for (const OpenFile& file : open_files_of(pid)) add(file.target, fmt::format("fd/{}", file.fd));
    for (const MemoryRegion& region : memory_map_of(pid)) {
      const std::string entry = fmt::format("map_files/{:x}-{:x}", region.begin, region.end);
      // The map spells a newline as \012.
      const bool escaped = region.path.find('\\') != std::string::npos;
      add(escaped ? std::filesystem::read_symlink(proc_path(pid, entry), gone).string()
                  : region.path,
          entry);
    }
  }
  return files;
}

std::vector<Blocker> unreachable_files(const std::vector<HeldFile>& files) {
  std::vector<Blocker> blockers;
  for (const HeldFile& file : files) {
    if (!file.has_lost_its_name || file.is_shared_memory()) continue;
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
    needed[i] = S_ISDIR(file.status.st_mode) ? NeededFile{file.path, true}
                                             : NeededFile{file.path,
                                                          false,
                                                          size,
                                                          file.status.st_ino,
                                                          modified_time(file.status),
                                                          sample_of(file.handle, size)};
  });
  return needed;
}

std::vector<Blocker> changed_files(const std::vector<NeededFile>& files) {
  std::vector<Blocker> blockers;
  for (const NeededFile& file : files) {
    if (const std::optional<std::string> change = change_of(file)) {
      blockers.push_back({0, fmt::format("the job needs {}, which {}", file.path, *change),
                          "Put back what was there when the job was saved."});
    }
  }
  return blockers;
}

}  // namespace ckpt
