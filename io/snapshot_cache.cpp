#include "io/snapshot_cache.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include "core/base/log.h"
#include "core/base/scope_exit.h"
#include "core/base/wait.h"
#include "io/directory_repository.h"

namespace ckpt {
namespace {

constexpr std::string_view kFillingSuffix = ".filling";
constexpr std::size_t kEntryDigits = 32;

// The address is part of it, so that whoever writes one place cannot stand in for another. The
// size is, so that a copy counts from the moment at which its lock is taken.
std::string entry_for(const std::string& address, const Summary& summary) {
  const std::string facts =
      fmt::format("{}\n{}\n{}\n{}", summary.id, summary.created, summary.sealed, address);
  return fmt::format("{}-{}", to_hex(hash_of(text_bytes(facts))), summary.stored_bytes);
}

// Nothing for a name that is not the cache's.
std::optional<std::uint64_t> bytes_of_entry(std::string_view name) {
  if (name.find_first_not_of("0123456789abcdef") != kEntryDigits || name[kEntryDigits] != '-')
    return std::nullopt;
  return leading_number(name.substr(kEntryDigits + 1));
}

void note_trouble(std::string_view problem) {
  log::note(fmt::format("the cache is of no use: {}", problem));
}

class CachedRepository final : public Repository {
 public:
  CachedRepository(std::shared_ptr<Repository> source, SnapshotCache& cache)
      : source_(std::move(source)), cache_(cache) {}

  Snapshot open(const std::string& name, Trust trust) override {
    return cache_.open(*source_, name, trust);
  }

  std::string address_of(const std::string& name) const override {
    return source_->address_of(name);
  }
  std::vector<Listing> list(const std::string& prefix) override { return source_->list(prefix); }
  DestinationFacts examine(const std::string& name, bool replace) override {
    return source_->examine(name, replace);
  }
  std::unique_ptr<SnapshotSink> create(const std::string& name,
                                       const CreateOptions& options) override {
    return source_->create(name, options);
  }
  void remove(const std::string& name, const std::string& id) override {
    source_->remove(name, id);
  }
  void sweep() override { source_->sweep(); }
  std::vector<std::string> folders() override { return source_->folders(); }
  std::optional<Note> read_note(const std::string& name) override {
    return source_->read_note(name);
  }
  bool swap_note(const std::string& name, const std::string& version,
                 const std::string& text) override {
    return source_->swap_note(name, version, text);
  }

 private:
  const std::shared_ptr<Repository> source_;
  SnapshotCache& cache_;
};

}  // namespace

SnapshotCache::SnapshotCache(LocalStorage& storage, Pipeline& pipeline, Path directory,
                             std::optional<std::uint64_t> bytes_max)
    : pipeline_(pipeline),
      directory_(std::move(directory)),
      bytes_max_(bytes_max),
      copies_(directory_repository(storage, directory_)) {}

Snapshot SnapshotCache::open(Repository& source, const std::string& name, Trust trust) {
  filling_.reset();
  opened_copy_.clear();
  const std::optional<Summary> summary = is_usable() ? source.look_up(name) : std::nullopt;
  if (!summary) return source.open(name, trust);
  const std::string address = source.address_of(name);
  const std::string entry = entry_for(address, *summary);
  if (std::optional<Snapshot> copy = open_copy(address, entry)) return std::move(*copy);
  std::optional<LockFile> turn = await_turn(entry);
  if (std::optional<Snapshot> copy = open_copy(address, entry)) return std::move(*copy);

  Snapshot snapshot = source.open(name, trust);
  // It may have been replaced just now.
  if (!turn || entry_for(address, summary_of(snapshot.manifest)) != entry) return snapshot;
  log::if_fails(note_trouble, [&] {
    if (!make_room(entry, summary->stored_bytes))
      return note_trouble(fmt::format("it has no room for {}", format_size(summary->stored_bytes)));
    filling_.emplace(std::move(*turn), Recording::of(snapshot, copies_->create(entry, {})));
  });
  return snapshot;
}

// Whoever can rename a copy can pass it off as another.
bool SnapshotCache::is_usable() const {
  bool is_ours = false;
  log::if_fails(note_trouble, [&] {
    make_private_directory(directory_);
    const struct stat status = stat_of(directory_);
    is_ours =
        S_ISDIR(status.st_mode) && status.st_uid == ::geteuid() && (status.st_mode & 022U) == 0;
    if (!is_ours)
      note_trouble(directory_.string() + " is not a directory that only we can write to");
  });
  return is_ours;
}

std::optional<Snapshot> SnapshotCache::open_copy(const std::string& address,
                                                 const std::string& entry) {
  if (::utimensat(AT_FDCWD, (directory_ / entry).c_str(), nullptr, AT_SYMLINK_NOFOLLOW) != 0)
    return std::nullopt;
  try {
    Snapshot copy = copies_->open(entry, Trust::kMustBeOurs);
    // Its size is that of its own packs, which may differ from the original's.
    if (entry_for(address, summary_of(copy.manifest))
            .compare(0, kEntryDigits, entry, 0, kEntryDigits) != 0)
      throw damage(entry, "it is a copy of another snapshot");
    log::detail(fmt::format("reading the copy in {}", (directory_ / entry).string()));
    opened_copy_ = entry;
    return copy;
  } catch (const Error& error) {
    log::detail(error.what());
    drop(entry);
    return std::nullopt;
  }
}

std::optional<LockFile> SnapshotCache::await_turn(const std::string& entry) {
  std::optional<LockFile> turn;
  try {
    poll_until(
        [&] {
          auto lock = LockFile::try_acquire(directory_ / (entry + std::string(kFillingSuffix)));
          if (lock) turn.emplace(std::move(*lock));
          return turn.has_value();
        },
        "another restore to fill the cache", pipeline_.cancellation());
  } catch (const Error& error) {
    pipeline_.cancellation().throw_if_requested();
    note_trouble(error.what());
  }
  return turn;
}

// A restore that is reading a copy has its files open, and does not mind their removal.
bool SnapshotCache::make_room(const std::string& entry, std::uint64_t bytes) {
  copies_->sweep();
  std::multimap<std::filesystem::file_time_type, std::string> by_use;
  std::uint64_t kept = 0;
  std::uint64_t coming = bytes;
  for (const std::string& name : list_directory(directory_)) {
    const std::optional<std::uint64_t> size = bytes_of_entry(name);
    if (!size || name.starts_with(entry)) continue;
    if (!name.ends_with(kFillingSuffix)) {
      std::error_code gone;
      by_use.emplace(std::filesystem::last_write_time(directory_ / name, gone), name);
      kept += *size;
    } else if (!LockFile::try_acquire(directory_ / name)) {
      coming += *size;
    }
  }
  const std::filesystem::space_info disk = std::filesystem::space(directory_);
  const std::uint64_t limit =
      bytes_max_
          ? std::min(*bytes_max_, kept + disk.available)
          : std::min(disk.capacity / 2, minus_or_zero(kept + disk.available, disk.capacity / 5));
  if (coming > limit) return false;
  for (auto oldest = by_use.begin(); kept + coming > limit; ++oldest) {
    drop(oldest->second);
    kept -= bytes_of_entry(oldest->second).value_or(0);
  }
  return true;
}

void SnapshotCache::drop(const std::string& entry) { remove_tree(directory_ / entry); }

void SnapshotCache::with_copies(const std::function<void()>& use) {
  const ScopeExit give_up([this] { filling_.reset(); });
  try {
    use();
  } catch (const Error& error) {
    if (opened_copy_.empty() || !is_unreadable(error) || error.id() == ErrorId::kRenamed) throw;
    log::note(fmt::format("dropping the cache's copy: {}", error.what()));
    drop(opened_copy_);
    use();
  }
  if (filling_) log::if_fails(note_trouble, [&] { filling_->recording->commit(pipeline_); });
}

std::shared_ptr<Repository> cached(std::shared_ptr<Repository> source, SnapshotCache& cache) {
  return std::make_shared<CachedRepository>(std::move(source), cache);
}

}  // namespace ckpt
