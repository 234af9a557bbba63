#include "io/directory_writer.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "core/base/scope_exit.h"
#include "core/format/index.h"
#include "io/layout.h"

namespace ckpt {
namespace {

void sync_directory(const Path& path) {
  sync_file(open_file(path, O_RDONLY | O_DIRECTORY).get(), path);
}

// A new directory's name is durable only once its parent is synced.
void make_directories_durably(const Path& path) {
  if (::access(path.c_str(), F_OK) == 0) return;
  make_directories_durably(path.parent_path());
  make_private_directory(path);
  sync_directory(path.parent_path());
}

void move(const Path& from, const Path& to) {
  if (::rename(from.c_str(), to.c_str()) != 0) throw os_error("publish " + to.string(), errno);
}

int exchange(const Path& a, const Path& b) {
  return ::renameat2(AT_FDCWD, a.c_str(), AT_FDCWD, b.c_str(), RENAME_EXCHANGE);
}

}  // namespace

DirectoryWriter::DirectoryWriter(PackIo& io, Path location, std::string id, bool replace,
                                 std::uint64_t pack_bytes)
    : io_(io),
      location_(std::move(location)),
      id_(std::move(id)),
      replace_(replace),
      pack_bytes_(pack_bytes),
      staging_(staging_path(location_, id_)) {
  make_directories_durably(staging_.parent_path());
  make_private_directory(staging_);
  struct stat status {};
  if (::lstat(staging_.c_str(), &status) != 0)
    throw os_error("examine " + staging_.string(), errno);
  // A mount point stays as it is, so it too must pass the test that restoring applies.
  if (is_ours(status) && staging_.parent_path() == location_) ::stat(location_.c_str(), &status);
  if (!is_ours(status)) {
    throw Error(
        Outcome::kRefused,
        fmt::format("another user could write to a snapshot at {} (owner {}, mode {:o}), so it "
                    "could not be restored",
                    location_.string(), status.st_uid, status.st_mode & 07777U),
        "Choose a new directory, on a file system that keeps root's ownership and modes.");
  }
  immediate_ = io_.is_immediate({.in_memory = is_in_memory(staging_)});
}

void DirectoryWriter::write(Bytes record, Done done) {
  std::unique_lock lock(mutex_);
  RecordLocation location{.bytes = static_cast<std::uint32_t>(record.size())};
  try {
    location.pack = take_pack_with_room(record.size());
  } catch (...) {
    lock.unlock();
    done({}, std::current_exception());
    return;
  }
  Pack& pack = packs_[location.pack];
  location.offset = std::exchange(pack.used, pack.used + record.size());
  // Writers of one tmpfs file take turns, so each gets a pack to itself while it copies.
  if (!immediate_) available_.push_back(location.pack);
  lock.unlock();

  io_.write(pack.file, location.offset, record,
            [this, location, done = std::move(done)](const std::exception_ptr& failure) {
              if (immediate_) {
                const std::lock_guard relock(mutex_);
                available_.push_back(location.pack);
              }
              done(location, failure);
            });
}

std::uint32_t DirectoryWriter::take_pack_with_room(std::uint64_t bytes) {
  while (!available_.empty()) {
    const std::uint32_t number = available_.back();
    available_.pop_back();
    if (packs_[number].used + bytes <= packs_[number].capacity) return number;
  }
  return create_pack(bytes);
}

std::uint32_t DirectoryWriter::create_pack(std::uint64_t bytes) {
  const Path path = staging_ / pack_file_name(id_, fmt::format("{:05}", packs_.size()));
  PackFile file = PackIo::adopt(path, open_file(path, O_RDWR | O_CREAT | O_EXCL));
  ScopeExit discard([&] { ::unlink(path.c_str()); });
  const std::uint64_t capacity = file.in_memory ? pack_bytes_ : preallocate(file, bytes);
  discard.dismiss();
  packs_.push_back({std::move(file), 0, capacity});
  return static_cast<std::uint32_t>(packs_.size() - 1);
}

// Direct writes that extend a file run one at a time; writes into allocated space do not.
std::uint64_t DirectoryWriter::preallocate(const PackFile& file, std::uint64_t at_least) const {
  for (std::uint64_t size = pack_bytes_;;) {
    if (::fallocate(file.fd->get(), 0, 0, static_cast<off_t>(size)) == 0 || errno == EOPNOTSUPP) {
      return size;
    }
    if (errno == EINTR) continue;
    const bool smaller_may_fit = errno == ENOSPC || errno == EDQUOT || errno == EFBIG;
    if (!smaller_may_fit || size <= at_least || ::ftruncate(file.fd->get(), 0) != 0) {
      throw os_error("write " + file.path.string(), errno);
    }
    size = std::max(at_least, round_down(size / 2, kRecordAlignment));
  }
}

std::unique_ptr<RecordSource> DirectoryWriter::read_back() {
  const std::lock_guard lock(mutex_);
  std::vector<PackFile> files;
  for (const Pack& pack : packs_) files.push_back(pack.file);
  return std::make_unique<PackReader>(io_, std::move(files));
}

void DirectoryWriter::write_synced(const std::string& name, Bytes bytes) const {
  const Path path = staging_ / name;
  const UniqueFd fd = open_file(path, O_WRONLY | O_CREAT | O_EXCL);
  write_all(fd.get(), bytes, path);
  sync_file(fd.get(), path);
}

void DirectoryWriter::commit(Manifest& manifest, std::span<const Extent> extents) {
  manifest.packs.clear();
  for (const Pack& pack : packs_) {
    if (::ftruncate(pack.file.fd->get(), static_cast<off_t>(pack.used)) != 0) {
      throw os_error("trim " + pack.file.path.string(), errno);
    }
    manifest.packs.push_back({pack.file.path.filename(), pack.used});
  }
  // After all the trimming, so that one journal commit serves every pack.
  for (const Pack& pack : packs_) sync_file(pack.file.fd->get(), pack.file.path);

  const std::vector<std::byte> index = serialize_index(extents);
  manifest.id = id_;
  manifest.index = {index_file_name(id_), index.size()};
  manifest.index_hash = hash_of(index);
  write_synced(manifest.index.name, index);
  write_synced(kManifestName, text_bytes(serialize_manifest(manifest)));
  sync_directory(staging_);

  if (staging_.parent_path() == location_ || !publish_by_rename()) publish_in_place(manifest);
}

// False if an old snapshot is in the way and the file system cannot swap two names.
bool DirectoryWriter::publish_by_rename() const {
  bool swapped = false;
  if (::rename(staging_.c_str(), location_.c_str()) != 0) {
    const bool occupied = errno == ENOTEMPTY || errno == EEXIST;
    swapped = occupied && replace_ && exchange(staging_, location_) == 0;
    if (!swapped && occupied && replace_ && errno == EINVAL) return false;
    if (!swapped) throw os_error("publish " + location_.string(), errno);
  }
  ScopeExit take_back([&] {
    static_cast<void>(swapped ? exchange(staging_, location_)
                              : ::rename(location_.c_str(), staging_.c_str()));
  });
  sync_directory(location_.parent_path());
  take_back.dismiss();
  return true;
}

// Files have names of their own, so they can stand beside an old snapshot's until the manifest is
// replaced. Storage::clean_up removes whichever set the manifest then does not name.
void DirectoryWriter::publish_in_place(const Manifest& manifest) const {
  const Path current = location_ / kManifestName;
  const std::optional<std::string> previous = read_text(current);
  if (previous && !replace_) throw os_error("publish " + location_.string(), EEXIST);
  const char* previous_name = "previous.json";
  if (previous) write_synced(previous_name, text_bytes(*previous));

  for (const FileInfo& pack : manifest.packs) move(staging_ / pack.name, location_ / pack.name);
  move(staging_ / manifest.index.name, location_ / manifest.index.name);
  sync_directory(location_);
  move(staging_ / kManifestName, current);
  ScopeExit take_back([&] {
    static_cast<void>(previous ? ::rename((staging_ / previous_name).c_str(), current.c_str())
                               : ::unlink(current.c_str()));
  });
  sync_directory(location_);
  take_back.dismiss();
}

}  // namespace ckpt
