#include "io/directory_writer.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "core/base/log.h"
#include "core/base/scope_exit.h"
#include "core/base/wait.h"
#include "core/codec/chunk_codec.h"
#include "core/format/index.h"
#include "core/pipeline/pipeline.h"
#include "io/claim.h"
#include "io/directory_lock.h"
#include "io/layout.h"
#include "io/occupant.h"

namespace ckpt {
namespace {

void move(const Path& from, const Path& to) {
  if (::rename(from.c_str(), to.c_str()) != 0) throw os_error("publish " + to.string(), errno);
}

int exchange(const Path& a, const Path& b) {
  return ::renameat2(AT_FDCWD, a.c_str(), AT_FDCWD, b.c_str(), RENAME_EXCHANGE);
}

}  // namespace

DirectoryWriter::DirectoryWriter(PackIo& io, Path directory, std::string id, bool replace,
                                 const std::vector<ProcessId>& dependants, std::uint64_t pack_bytes)
    : io_(io),
      directory_(std::move(directory)),
      id_(std::move(id)),
      replace_(replace),
      pack_bytes_(pack_bytes),
      staging_(staging_path(directory_, id_)) {
  make_directories_durably(staging_.parent_path());
  make_private_directory(staging_);
  // The mode masks an inherited ACL, but only until somebody lets a group read the snapshot.
  for (const char* acl : {"system.posix_acl_default", "system.posix_acl_access"})
    ::lremovexattr(staging_.c_str(), acl);
  struct stat status {};
  if (::lstat(staging_.c_str(), &status) != 0)
    throw os_error("examine " + staging_.string(), errno);
  // A mount point stays as it is, so it too must pass the test that restoring applies.
  if (is_ours(status) && staging_.parent_path() == directory_) ::stat(directory_.c_str(), &status);
  if (const auto distrust = distrust_of(directory_, status)) throw Error({*distrust});
  write_claim(Claim::ours(directory_, dependants), staging_ / claim_file_name(id_), staging_);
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
  PackFile file = PackIo::adopt(path, open_file(path, O_RDWR | O_CREAT | O_EXCL), pack_bytes_);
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
    if (errno == EINTR || (errno == EINVAL && turn_off_direct_io(file.fd->get()))) continue;
    const bool smaller_may_fit = errno == ENOSPC || errno == EDQUOT || errno == EFBIG;
    if (!smaller_may_fit || size <= at_least || ::ftruncate(file.fd->get(), 0) != 0) {
      throw os_error("write " + file.path.string(), errno);
    }
    size = std::max(at_least, round_down(size / 2, kRecordAlignment));
  }
}

class DirectoryWriter::Reader final : public RecordSource {
 public:
  explicit Reader(DirectoryWriter& writer) : writer_(writer) {}
  void read(RecordLocation location, MutableBytes into, Done done) override {
    writer_.io_.read(writer_.file_of(location.pack), location.offset, into, std::move(done));
  }
  bool is_immediate() const override { return writer_.immediate_; }
  std::string pack_name(std::uint32_t pack) const override { return writer_.file_of(pack).path; }

 private:
  DirectoryWriter& writer_;
};

std::unique_ptr<RecordSource> DirectoryWriter::read_back() {
  return std::make_unique<Reader>(*this);
}

void DirectoryWriter::discard(RecordLocation record) noexcept {
  std::unique_lock lock(mutex_);
  const int fd = packs_[record.pack].file.fd->get();
  lock.unlock();
  ::fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(record.offset),
              record.bytes);
}

PackFile DirectoryWriter::file_of(std::uint32_t pack) {
  const std::lock_guard lock(mutex_);
  return packs_.at(pack).file;
}

std::vector<PackInfo> DirectoryWriter::packs() {
  const std::lock_guard lock(mutex_);
  std::vector<PackInfo> all;
  all.reserve(packs_.size());
  for (const Pack& pack : packs_)
    all.push_back({pack.file.path.filename(), pack.used, pack.shared});
  return all;
}

std::vector<Hash> DirectoryWriter::share_with(const std::vector<Path>& parents, bool check,
                                              const Notary* notary, const CheckedParts& checked) {
  parents_ = ParentChunks(io_, parents);
  checked_packs_ = {checked.begin(), checked.end()};
  checks_parents_ = check;
  notary_ = notary;
  return parents_.hashes();
}

// With a name of its own in the staging directory, a pack no longer depends on its parent.
std::optional<DirectoryWriter::TakenOver> DirectoryWriter::take_over(std::uint32_t parent_pack) {
  const std::lock_guard sharing(sharing_mutex_);
  const auto [entry, is_new] = taken_over_.try_emplace(parent_pack);
  if (!is_new) return entry->second;
  const Path path =
      staging_ / pack_file_name(id_, fmt::format("{}{:05}", kSharedLabel, parent_pack));
  const Path& origin = parents_.path_of(parent_pack);
  // Before the link, which changes it.
  const struct stat found = status_of_pack(open_own_pack(origin).get(), origin);
  PackFile file = share_pack(origin, path);
  const struct stat taken = status_of_pack(file.fd->get(), path);
  // Nobody has read a copy or a clone back.
  const bool is_checked = taken.st_dev == found.st_dev && taken.st_ino == found.st_ino &&
                          !checked_packs_.empty() &&
                          checked_packs_.contains(parents_.fingerprint(parent_pack, found));
  const auto size = static_cast<std::uint64_t>(taken.st_size);
  const std::lock_guard lock(mutex_);
  packs_.push_back({std::move(file), size, size, true});
  return entry->second = TakenOver{static_cast<std::uint32_t>(packs_.size() - 1), is_checked};
}

// From a disk to memory, where a whole pack would take the room that a few records need.
std::optional<RecordLocation> DirectoryWriter::copy_in(RecordLocation from, Hash hash,
                                                       std::uint32_t length) {
  thread_local const Mapping kRecord = Mapping::anonymous(kRecordBytesMax);
  thread_local const Mapping kPlain = Mapping::anonymous(kChunkBytesMax);
  const MutableBytes record = kRecord.bytes().first(from.bytes);
  const Path& origin = parents_.path_of(from.pack);
  io_.read_now(PackIo::adopt(origin, open_own_pack(origin)), from.offset, record);
  if (!ChunkCodec::local().is_intact(record, hash, kPlain.bytes().first(length)))
    throw damage(origin, "a record fails its check");
  return write_now(*this, restamp_record(record, as_unplaced({})));
}

void DirectoryWriter::check_reusable(Pipeline& pipeline) {
  if (checked_) return;
  const std::vector<Hash> hashes = parents_.hashes();
  std::map<Hash, RecordLocation> found;
  std::mutex found_mutex;
  pipeline.for_each(hashes.size(), [&](std::size_t i) {
    const std::optional<RecordLocation> location = reuse(hashes[i], parents_.length_of(i));
    const std::lock_guard lock(found_mutex);
    if (location) found.emplace(hashes[i], *location);
  });
  checked_ = std::move(found);
}

std::optional<RecordLocation> DirectoryWriter::reuse(Hash hash, std::uint32_t length) {
  std::optional<RecordLocation> location = parents_.find(hash, length);
  if (!location) return std::nullopt;
  if (checked_) return has_checked(hash) ? std::optional(checked_->at(hash)) : std::nullopt;
  const Path& origin = parents_.path_of(location->pack);
  try {
    if (copies_records_ && !is_in_memory(origin)) return copy_in(*location, hash, length);
    const std::optional<TakenOver> taken = take_over(location->pack);
    if (!taken) return std::nullopt;
    location->pack = taken->pack;
    if (!checks_parents_ || taken->is_checked ||
        is_reusable(io_, file_of(taken->pack), *location, hash, length, notary_))
      return location;
    log::note(origin.string() + " is damaged; what cannot be reused from it is stored anew");
  } catch (const Error& error) {
    log::note(fmt::format("what cannot be reused from {} is stored anew: {}", origin.string(),
                          error.what()));
  }
  return std::nullopt;
}

std::set<std::uint32_t> DirectoryWriter::mostly_dead_packs(std::span<const Extent> extents) {
  std::set<RecordLocation> live;
  for (const Extent& extent : extents) {
    if (!extent.is_zero() && packs_[extent.record.pack].shared) live.insert(extent.record);
  }
  std::vector<std::uint64_t> live_bytes(packs_.size());
  for (const RecordLocation& record : live) live_bytes[record.pack] += record.bytes;
  std::set<std::uint32_t> dead;
  for (std::uint32_t i = 0; i < packs_.size(); ++i) {
    if (packs_[i].shared && 2 * live_bytes[i] <= packs_[i].used) dead.insert(i);
  }
  return dead;
}

void DirectoryWriter::move_records_out_of(const std::set<std::uint32_t>& packs,
                                          std::vector<Extent>& extents) {
  constexpr std::size_t kBuffers = 8;
  std::map<RecordLocation, RecordLocation> moves;
  BufferPool buffers(kBuffers, kRecordBytesMax);
  TaskGroup writes;
  for (const Extent& extent : extents) {
    if (extent.is_zero() || !packs.contains(extent.record.pack)) continue;
    const auto [move, is_new] = moves.try_emplace(extent.record);
    if (!is_new) continue;
    writes.throw_if_failed();
    BufferPool::Buffer buffer = buffers.acquire();
    const MutableBytes record(buffer.get(), extent.record.bytes);
    const PackFile from = file_of(extent.record.pack);
    io_.read_now(from, extent.record.offset, record);
    if (!holds_content(record, extent.hash, extent.length))
      throw damage(from.path, "it has changed");
    writes.start();
    write(restamp_record(record, header_of(extent)),
          [&writes, &to = move->second, buffer = std::move(buffer)](
              RecordLocation location, const std::exception_ptr& failure) mutable {
            to = location;
            buffer.reset();
            writes.finish(failure);
          });
  }
  writes.wait();
  writes.throw_if_failed();
  for (Extent& extent : extents) {
    if (const auto move = moves.find(extent.record); move != moves.end())
      extent.record = move->second;
  }
}

// Drops the packs that are not worth sharing, makes the rest durable, and numbers them anew.
std::vector<PackInfo> DirectoryWriter::finish_packs(std::vector<Extent>& extents) {
  const std::set<std::uint32_t> dead = mostly_dead_packs(extents);
  if (!dead.empty()) move_records_out_of(dead, extents);
  for (const Pack& pack : packs_) {
    if (!pack.shared && ::ftruncate(pack.file.fd->get(), static_cast<off_t>(pack.used)) != 0) {
      throw os_error("trim " + pack.file.path.string(), errno);
    }
  }
  const std::vector<PackInfo> all = packs();
  std::vector<PackInfo> kept;
  std::vector<std::uint32_t> numbers;
  for (std::uint32_t i = 0; i < all.size(); ++i) {
    numbers.push_back(static_cast<std::uint32_t>(kept.size()));
    if (dead.contains(i)) {
      ::unlink(packs_[i].file.path.c_str());
      continue;
    }
    // After all the trimming, so that one journal commit serves every pack.
    sync_file(packs_[i].file.fd->get(), packs_[i].file.path);
    kept.push_back(all[i]);
  }
  for (Extent& extent : extents) {
    if (!extent.is_zero()) extent.record.pack = numbers[extent.record.pack];
  }
  return kept;
}

void DirectoryWriter::write_synced(const std::string& name, Bytes bytes) const {
  const Path path = staging_ / name;
  const UniqueFd fd = open_file(path, O_WRONLY | O_CREAT | O_EXCL);
  write_all(fd.get(), bytes, path);
  sync_file(fd.get(), path);
}

void DirectoryWriter::commit(Manifest& manifest, std::span<const Extent> extents) {
  std::vector<Extent> final_extents(extents.begin(), extents.end());
  manifest.packs = finish_packs(final_extents);
  const std::vector<std::byte> index = serialize_index(final_extents);
  describe_index(manifest, id_, index);

  write_synced(manifest.index.name, index);
  write_synced(kManifestName, text_bytes(serialize_manifest(manifest)));
  sync_directory(staging_);

  publish(manifest);
}

// Much may have come to the location since it was examined, so it is judged again, under its lock.
void DirectoryWriter::publish(const Manifest& manifest) const {
  const bool is_beside = staging_.parent_path() != directory_;
  if (is_beside && publish_by_rename(false)) return;
  // Another save's claim lasts only a moment beyond its commit, if its job runs on.
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(5);
  for (;; std::this_thread::sleep_for(kPollInterval)) {
    const DirectoryLock lock(directory_);
    const Occupant occupant(directory_);
    if (replace_ && occupant.is_claimed && Clock::now() < deadline) continue;
    if (occupant.protection) throw Error({*occupant.protection}).as(Outcome::kUndone);
    if (occupant.has_snapshot && !replace_)
      throw os_error("publish " + directory_.string(), EEXIST);
    if (occupant.foreign_entry == kManifestName)
      throw os_error("publish " + (directory_ / kManifestName).string(), EEXIST);
    if (is_beside && !occupant.foreign_entry && publish_by_rename(static_cast<bool>(lock))) return;
    return publish_in_place(manifest);
  }
}

// False if something is in the way, or the file system cannot move these directories.
bool DirectoryWriter::publish_by_rename(bool swaps) const {
  if ((swaps ? exchange(staging_, directory_) : ::rename(staging_.c_str(), directory_.c_str())) !=
      0) {
    if (errno == ENOTEMPTY || errno == EEXIST || errno == EINVAL || errno == EXDEV) return false;
    throw os_error("publish " + directory_.string(), errno);
  }
  ScopeExit take_back([&] {
    static_cast<void>(swaps ? exchange(staging_, directory_)
                            : ::rename(directory_.c_str(), staging_.c_str()));
  });
  sync_directory(directory_.parent_path());
  take_back.dismiss();
  return true;
}

// Files have names of their own, so they can stand beside an old snapshot's until the manifest is
// replaced. Drafts::clean_up removes whichever set the manifest then does not name.
void DirectoryWriter::publish_in_place(const Manifest& manifest) const {
  const Path current = directory_ / kManifestName;
  const std::optional<std::string> previous = read_text(current);
  if (previous && !replace_) throw os_error("publish " + directory_.string(), EEXIST);
  if (previous) write_synced(kPreviousManifestName, text_bytes(*previous));

  for (const PackInfo& pack : manifest.packs) move(staging_ / pack.name, directory_ / pack.name);
  move(staging_ / manifest.index.name, directory_ / manifest.index.name);
  // A second copy, since the staging directory still needs one to be swept.
  if (const auto claim = read_claim(staging_ / claim_file_name(id_)))
    write_claim(*claim, directory_ / claim_file_name(id_), staging_);
  sync_directory(directory_);
  move(staging_ / kManifestName, current);
  ScopeExit take_back([&] {
    static_cast<void>(previous
                          ? ::rename((staging_ / kPreviousManifestName).c_str(), current.c_str())
                          : ::unlink(current.c_str()));
  });
  sync_directory(directory_);
  take_back.dismiss();
}

}  // namespace ckpt
