#include "core/resources/files/needed_files.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <set>

#include "core/base/log.h"
#include "core/resources/files/file_times.h"
#include "core/resources/files/leases.h"

namespace ckpt {
namespace {

// A job may have a data set of terabytes open.
constexpr std::uint64_t kReadBeforePauseMax = 64 * kGiB;
constexpr std::uint64_t kReadInPauseMax = 32 * kMiB;
constexpr std::size_t kSampleBytes = 32 * kKiB;
constexpr const char* kPutBack =
    "Put back what was there when the job was saved. With --files, a save takes such files along.";

std::uint64_t size_of(const struct stat& status) {
  return static_cast<std::uint64_t>(status.st_size);
}

// Those that are not in the snapshot and have a content, smallest first.
std::vector<const HeldFile*> regular_files_in(const std::vector<HeldFile>& files) {
  std::vector<const HeldFile*> found;
  for (const HeldFile& file : files) {
    if (S_ISREG(file.status.st_mode) && !file.is_shared_memory()) found.push_back(&file);
  }
  std::ranges::stable_sort(found, {}, [](const HeldFile* file) { return file->status.st_size; });
  return found;
}

// Of a file's two ends. It is all that format 1's writers took, and all that its readers compare.
Hash sample_of(const UniqueFd& fd, std::uint64_t size) {
  std::array<std::byte, kSampleBytes> sample{};
  const std::size_t half = kSampleBytes / 2;
  const auto last = static_cast<off_t>(minus_or_zero(size, half));
  const bool is_read = ::pread(fd.get(), sample.data(), half, 0) >= 0 &&
                       ::pread(fd.get(), &sample[half], half, last) >= 0;
  return is_read ? hash_of(sample) : Hash();
}

// The inodes of whose opening or reading an inotify or fanotify descriptor tells.
std::set<ino_t> watched_for_reads(const DescriptorTables& tables) {
  std::set<ino_t> inodes;
  for (const OpenFile& file : all_files(tables)) {
    for (const std::string_view line : split(file.info, "\n")) {
      const auto field = [&](std::string_view key) {
        const std::size_t at = line.find(key);
        return at == line.npos ? 0 : leading_number(line.substr(at + key.size()), 16).value_or(0);
      };
      if ((field(" mask:") & (IN_OPEN | IN_ACCESS | IN_CLOSE_NOWRITE)) != 0)
        inodes.insert(field(" ino:"));
    }
  }
  return inodes;
}

bool is_watched(const HeldFile& file, const std::set<ino_t>& watched) {
  struct stat directory {};
  return !watched.empty() && (watched.contains(file.status.st_ino) ||
                              (::stat(Path(file.path).parent_path().c_str(), &directory) == 0 &&
                               watched.contains(directory.st_ino)));
}

bool is_locked(int fd) {
  struct flock whole {
    .l_type = F_RDLCK
  };
  return (::flock(fd, LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK) ||
         (::fcntl(fd, F_OFD_GETLK, &whole) == 0 && whole.l_type != F_UNLCK);
}

// What is wrong with it, short of its content.
std::optional<std::string> outward_change(const NeededFile& file, const Path& place,
                                          bool follows_links, struct stat& status) {
  if (!follows_links && !try_open_without_links(place, O_PATH) && errno == ELOOP) {
    return "now lies behind a symbolic link";
  }
  if (::stat(place.c_str(), &status) != 0) return "is missing";
  if (file.is_directory ? !S_ISDIR(status.st_mode) : !S_ISREG(status.st_mode)) {
    return "is now another kind of file";
  }
  if (!file.is_directory && size_of(status) != file.bytes)
    return fmt::format("has {} bytes and had {}", status.st_size, file.bytes);
  return std::nullopt;
}

class FileCheck {
 public:
  FileCheck(bool follows_links, bool beside_original)
      : follows_links_(follows_links), beside_original_(beside_original) {}

  /// What the snapshot `has_copy` of is compared elsewhere.
  void look_at(const NeededFile& file, const Path& place, bool has_copy) {
    places_[&file] = place;
    struct stat status {};
    const auto change = outward_change(file, place, follows_links_, status);
    if (change && has_copy) return;
    if (change) {
      blockers_.push_back({0, needs(file, *change), kPutBack, ErrorId::kFileMissing});
    } else if (leases_.would_break(status, file.is_written)) {
      blockers_.push_back({0, needs(file, "another process has a lease on"), "End that process.",
                           ErrorId::kFileInUse});
    } else if (!file.is_directory) {
      check_use(file);
      if (!has_copy) check_content(file, status);
    }
    if (!change && !has_copy) check_mode(file, status.st_mode & 07777U);
  }

  std::vector<Blocker> finish(Pipeline& pipeline) {
    if (unread_.empty()) return blockers_;
    FileDigests known = FileDigests::of_this_host();
    std::vector<FileToRead> files;
    std::vector<const NeededFile*> saved;
    for (const auto& [file, status] : unread_) {
      if (known.find(status) == file->content) continue;
      files.push_back({file->path, open(*file)});
      saved.push_back(file);
    }
    const std::vector<Hash> digests = known.learn(pipeline, files);
    for (std::size_t i = 0; i < saved.size(); ++i) {
      if (digests[i] != saved[i]->content) has_changed(*saved[i]);
    }
    return blockers_;
  }

 private:
  static std::string needs(const NeededFile& file, const std::string& which) {
    return fmt::format("the job needs {}, which {}", file.path, which);
  }
  UniqueFd open(const NeededFile& file) const {
    return (follows_links_ ? try_open : try_open_without_links)(places_.at(&file),
                                                                O_RDONLY | O_NONBLOCK | O_NOCTTY);
  }

  void has_changed(const NeededFile& file) {
    blockers_.push_back({0, needs(file, "has changed"), kPutBack, ErrorId::kFileChanged,
                         Blocker::Weight::kDiffers});
  }

  // A job keeps what it has open through a chmod. But CRIU opens as root, so another user's job
  // might get to write where it may not.
  void check_mode(const NeededFile& file, std::uint32_t mode) {
    if (mode == file.mode) return;
    const std::string message =
        needs(file, fmt::format("has mode {:o} and had {:o}", mode, file.mode));
    if (file.is_written && !follows_links_) {
      blockers_.push_back({0, message, "Give it that mode again.", ErrorId::kFileChanged,
                           Blocker::Weight::kDiffers});
    } else if (!std::exchange(has_told_of_modes_, true)) {
      blockers_.push_back({0, message + "; others may have new modes too",
                           "The job keeps these files, but may be unable to open them again.",
                           ErrorId::kFileMode, Blocker::Weight::kWarns});
    }
  }

  void check_use(const NeededFile& file) {
    const bool must_be_unused = file.is_written && beside_original_;
    if (!file.is_locked && !must_be_unused) return;
    const UniqueFd fd = open(file);
    if (!(must_be_unused && is_in_use(fd.get())) && !(file.is_locked && is_locked(fd.get())))
      return;
    blockers_.push_back(
        {0,
         fmt::format("the job {} {}, and another process has it",
                     file.is_locked ? "locks" : "writes to", file.path),
         "End that process. A job that is to be cloned should not hold such a file.",
         ErrorId::kFileInUse});
  }

  void check_content(const NeededFile& file, const struct stat& status) {
    const bool has_its_inode = status.st_ino == file.inode;
    const bool has_its_time = nanoseconds_of(status.st_mtim) == file.modified;
    const bool is_untouched =
        has_its_inode && has_its_time && nanoseconds_of(status.st_ctim) == file.changed;
    if (file.content != Hash()) {
      if (!is_untouched || !file.times_tell) unread_.emplace_back(&file, status);
    } else if (is_untouched || (file.changed == 0 && has_its_time)) {
      return;
    } else if ((has_its_inode && !has_its_time && file.bytes > kSampleBytes) ||
               (file.sample != Hash() && sample_of(open(file), file.bytes) != file.sample)) {
      has_changed(file);
    } else if (file.changed != 0) {
      blockers_.push_back(
          {0,
           needs(file, "was replaced or touched since, and which the save could not read in full"),
           "Make sure that it has the same content.", ErrorId::kFileUnverified,
           Blocker::Weight::kDiffers});
    }
  }

  const bool follows_links_;
  const bool beside_original_;
  const Leases leases_;
  bool has_told_of_modes_ = false;
  std::map<const NeededFile*, Path> places_;
  std::vector<std::pair<const NeededFile*, struct stat>> unread_;
  std::vector<Blocker> blockers_;
};

}  // namespace

FileDigests read_needed_files(Pipeline& pipeline, const std::vector<HeldFile>& files,
                              const DescriptorTables& tables) {
  FileDigests digests = FileDigests::of_this_host();
  const std::set<ino_t> watched = watched_for_reads(tables);
  std::vector<FileToRead> unknown;
  std::uint64_t total = 0;
  for (const HeldFile* file : regular_files_in(files)) {
    // Our reading would leave the job events, for which it would then be refused.
    if (is_watched(*file, watched)) continue;
    const std::uint64_t bytes = size_of(file->status);
    if (file->is_stored_to) {
      // Then less is left to write in the pause.
      if (bytes > kReadInPauseMax) make_writes_show(file->open().get());
    } else if (digests.find(file->status) == Hash()) {
      UniqueFd fd = file->open();
      if (can_show_writes(fd.get()) && (total += bytes) <= kReadBeforePauseMax)
        unknown.push_back({file->path, std::move(fd)});
    }
  }
  if (total > 4 * kGiB) {
    log::note(fmt::format("reading {} of the job's files, which this host does once for each",
                          format_size(std::min(total, kReadBeforePauseMax))));
  }
  digests.learn(pipeline, unknown);
  return digests;
}

std::vector<NeededFile> describe_needed_files(Pipeline& pipeline,
                                              const std::vector<HeldFile>& files,
                                              const FileDigests& digests) {
  const std::vector<const HeldFile*> regular = regular_files_in(files);
  std::vector<NeededFile> needed(regular.size());
  pipeline.for_each(regular.size(), [&](std::size_t i) {
    const HeldFile& file = *regular[i];
    const struct stat& status = file.status;
    needed[i] = {file.path,
                 false,
                 status.st_mode & 07777U,
                 size_of(status),
                 status.st_ino,
                 nanoseconds_of(status.st_mtim),
                 sample_of(file.open(), size_of(status)),
                 file.is_written,
                 file.is_locked,
                 nanoseconds_of(status.st_ctim),
                 file.is_stored_to ? Hash() : digests.find(status),
                 file.is_stored_to};
  });

  std::vector<FileToRead> unknown;
  std::vector<NeededFile*> waiting;
  std::uint64_t total = 0;
  for (std::size_t i = 0; i < needed.size(); ++i) {
    needed[i].times_tell = needed[i].content != Hash();
    if (needed[i].times_tell) continue;
    UniqueFd fd = regular[i]->open();
    // However big it is, a file is read if nothing else would tell of a change.
    needed[i].times_tell =
        (total += needed[i].bytes) > kReadInPauseMax && make_writes_show(fd.get());
    if (needed[i].times_tell) continue;
    unknown.push_back({needed[i].path, std::move(fd)});
    waiting.push_back(&needed[i]);
  }
  const std::vector<Hash> late = digests_of(pipeline, unknown);
  for (std::size_t i = 0; i < late.size(); ++i) waiting[i]->content = late[i];

  for (const HeldFile& file : files) {
    if (S_ISDIR(file.status.st_mode))
      needed.push_back({file.path, true, file.status.st_mode & 07777U});
  }
  return needed;
}

std::vector<Blocker> unusable_files(Pipeline& pipeline, const Manifest& manifest,
                                    bool beside_original) {
  FileCheck comparison(manifest.is_all_root(), beside_original);
  for (const NeededFile& file : manifest.needed_files) {
    // A directory in /dev/shm is made along with the shared files.
    if (!is_in_shared_memory(file.path))
      comparison.look_at(file, file.path, !manifest.saved_path_of(file.path).empty());
  }
  return comparison.finish(pipeline);
}

std::vector<Blocker> unusable_files(Pipeline& pipeline, const std::vector<RelocatedFile>& files) {
  FileCheck comparison(false, false);
  for (const auto& [file, place] : files) comparison.look_at(*file, place, false);
  return comparison.finish(pipeline);
}

}  // namespace ckpt
