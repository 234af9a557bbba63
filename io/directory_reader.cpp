#include "io/directory_reader.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "core/base/ranges.h"
#include "core/format/index.h"
#include "core/store/index_buffer.h"
#include "io/layout.h"

namespace ckpt {
namespace {

// Opens everything through one descriptor and judges what was opened, so that nothing can be
// swapped between the check and the use.
class SnapshotDirectory {
 public:
  SnapshotDirectory(const Path& directory, Trust trust)
      : directory_(directory), trust_(trust), fd_(try_open(directory, O_RDONLY | O_DIRECTORY)) {
    if (!fd_ && (errno == ENOENT || errno == ENOTDIR)) throw no_snapshot();
    if (!fd_) throw os_error("open " + directory.string(), errno).as(Outcome::kRefused);
    checked_status(fd_, directory_);
  }

  /// Whether a save has put another snapshot under this name since this was opened.
  bool is_replaced() const {
    struct stat now {};
    struct stat then {};
    if (::stat((manifest_ ? directory_ / kManifestName : directory_).c_str(), &now) != 0)
      return false;
    return ::fstat((manifest_ ? manifest_ : fd_).get(), &then) == 0 && now.st_ino != then.st_ino;
  }

  Manifest read_manifest() {
    const std::vector<std::string> names = list_directory(directory_);
    if (std::ranges::none_of(names, [&](const std::string& name) {
          return name == kManifestName ||
                 (is_data_file_name(name) && !is_leftover(directory_, name));
        })) {
      throw no_snapshot();
    }
    const Path path = directory_ / kManifestName;
    const UniqueFd& fd = manifest_ = open(kManifestName);
    const std::uint64_t size = file_size(fd.get(), path);
    if (size > kManifestBytesMax) throw damage(path, "it is too big");
    return parse_manifest(read_up_to(fd.get(), size, path), path);
  }

  UniqueFd open_sized(const FileInfo& file) const {
    UniqueFd fd = open(file.name);
    const std::uint64_t size = file_size(fd.get(), file.name);
    if (size != file.bytes) {
      throw damage(directory_ / file.name,
                   fmt::format("it has {} bytes and should have {}", size, file.bytes));
    }
    return fd;
  }

 private:
  Error no_snapshot() const {
    return {Outcome::kRefused, fmt::format("there is no snapshot at {}", directory_.string()),
            S_ISREG(stat_of(directory_).st_mode)
                ? "Give a directory. A file that `--to -` wrote is read with `- <FILE`."
                : "Give the directory that `ckpt save --to` wrote. For a series, `ckpt list` shows "
                  "whether it has one, and whether its job has finished.",
            ErrorId::kNoSnapshot};
  }

  UniqueFd open(const std::string& name) const {
    const Path path = directory_ / name;
    // O_NONBLOCK, or a FIFO in a file's place would hang the command.
    UniqueFd fd(::openat(fd_.get(), name.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));
    if (!fd && errno == ENOENT) throw damage(path, "it is missing");
    if (!fd) throw os_error("open " + path.string(), errno).as(Outcome::kRefused);
    if (!S_ISREG(checked_status(fd, path).st_mode)) throw damage(path, "it is not a regular file");
    ::fcntl(fd.get(), F_SETFL, 0);
    return fd;
  }

  struct stat checked_status(const UniqueFd& fd, const Path& path) const {
    const struct stat status = stat_of(fd.get(), path);
    if (trust_ != Trust::kAnyOwner && !is_ours(status)) {
      throw Error(
          Outcome::kRefused,
          fmt::format("another user could have written {} (owner {}, mode {:o}), and restoring a "
                      "snapshot runs its code",
                      path.string(), status.st_uid, status.st_mode & 07777U),
          fmt::format("If you trust it, run: chown -R {0} '{1}' && chmod -R go-rwx '{1}'",
                      ::geteuid(), directory_.string()),
          ErrorId::kUntrusted);
    }
    return status;
  }

  Path directory_;
  Trust trust_;
  UniqueFd fd_;
  UniqueFd manifest_;  // open, so that no later one gets its inode number
};

Snapshot read_snapshot(PackIo& io, const Path& directory, SnapshotDirectory& files) {
  Snapshot snapshot{files.read_manifest(), {}};
  const Manifest& manifest = snapshot.manifest;

  const Path index_path = directory / manifest.index.name;
  const UniqueFd index_fd = files.open_sized(manifest.index);
  std::vector<std::byte> index = make_index_buffer(manifest);
  index.resize(read_up_to(index_fd.get(), index, index_path));
  snapshot.chunks.extents = parse_index(index, manifest, index_path);

  std::vector<PackFile> packs = transformed(manifest.packs, [&](const PackInfo& pack) {
    return PackIo::adopt(directory / pack.name, files.open_sized({pack.name, pack.bytes}));
  });
  snapshot.chunks.records = std::make_unique<PackReader>(io, std::move(packs));
  return snapshot;
}

}  // namespace

Snapshot open_directory(PackIo& io, const Path& directory, Trust trust) {
  // Once its files are open, a snapshot can be read to its end whatever becomes of their names.
  constexpr int kTriesMax = 100;
  for (int tries = 1;; ++tries) {
    SnapshotDirectory files(directory, trust);
    try {
      return read_snapshot(io, directory, files);
    } catch (const Error&) {
      if (tries == kTriesMax || !files.is_replaced()) throw;
    }
  }
}

std::optional<Summary> read_summary(const Path& directory) {
  const Path path = directory / kManifestName;
  if (const UniqueFd fd = try_open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY)) {
    std::string start(kSummaryBytesMax, '\0');
    start.resize(read_at(fd.get(), 0, std::as_writable_bytes(std::span(start)), path));
    if (auto summary = parse_summary(start)) return summary;
  }
  try {
    return summary_of(SnapshotDirectory(directory, Trust::kAnyOwner).read_manifest());
  } catch (const Error& error) {
    // Other programs have files called manifest.json too, and a snapshot may just be going.
    const std::vector<std::string> names = list_directory(directory);
    const bool has_data =
        std::ranges::any_of(names, [](const std::string& name) { return is_data_file_name(name); });
    if (error.id() == ErrorId::kNoPrivileges || error.id() == ErrorId::kIoError ||
        (has_data && error.id() != ErrorId::kNoSnapshot))
      throw;
    return std::nullopt;
  }
}

std::optional<Manifest> try_read_manifest(const Path& directory) noexcept {
  try {
    return SnapshotDirectory(directory, Trust::kAnyOwner).read_manifest();
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

}  // namespace ckpt
