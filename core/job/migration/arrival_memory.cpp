#include "core/job/migration/arrival_memory.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include "core/base/log.h"
#include "core/job/capture/spool.h"
#include "core/os/host.h"

namespace ckpt {
namespace {

// A source that is well asks for the restore at once, and decides at once after it.
constexpr std::chrono::seconds kWaitForPrepare(10);
constexpr std::chrono::seconds kWaitForDecision(1);
constexpr std::chrono::minutes kWaitAfterFailure(1);

}  // namespace

void ArrivalMemory::reserve(const std::string& name, std::uint64_t bytes, std::uint64_t gpu_bytes) {
  const std::string id = name.substr(std::min(name.size(), arriving_snapshot("").size()));
  const std::lock_guard lock(mutex_);
  if (!is_id(id) || name != arriving_snapshot(id) || bytes > kStreamBytesMax || find(name)) return;
  const Use use{bytes, minus_or_zero(bytes, gpu_bytes), true};
  std::uint64_t total = use.reserved_bytes;
  std::uint64_t for_jobs = use.job_bytes;
  for (const auto& [other, earlier] : uses_) {
    total += earlier.reserved_bytes;
    for_jobs += earlier.job_bytes;
  }
  if (spare_memory(::getpid()) < total + for_jobs) return;
  const std::optional<Path> place = find_fast_spool(context_, {name, total});
  if (!place || !context_.places.resolve(*place).examine(false).in_memory) return;
  make_private_directory(options_.links);
  std::filesystem::create_symlink(*place, options_.links / name);
  uses_[name] = use;
}

void ArrivalMemory::end_upload(const std::string& name) {
  const std::lock_guard lock(mutex_);
  const std::optional<Path> place = find(name);
  if (!place || !std::filesystem::exists(*place)) return remove_locked(name);
  Use& use = uses_[name];
  use = {use.reserved_bytes, use.job_bytes, false, Clock::now() + kWaitForPrepare};
}

std::optional<Path> ArrivalMemory::find(const std::string& name) const {
  std::error_code missing;
  const Path place = std::filesystem::read_symlink(options_.links / name, missing);
  return missing ? std::nullopt : std::optional(place);
}

Path ArrivalMemory::pin(const std::string& name) {
  const std::lock_guard lock(mutex_);
  const std::optional<Path> place = find(name);
  if (place) uses_[name].is_pinned = true;
  return place.value_or(options_.snapshots / name);
}

void ArrivalMemory::unpin(const std::string& name) {
  const std::lock_guard lock(mutex_);
  if (const auto use = uses_.find(name); use != uses_.end())
    use->second = {use->second.reserved_bytes, use->second.job_bytes, false,
                   Clock::now() + kWaitForDecision};
}

void ArrivalMemory::remove(const std::string& name) {
  const std::lock_guard lock(mutex_);
  remove_locked(name);
}

// After a reboot, anyone could have made a directory of that name.
void ArrivalMemory::remove_locked(const std::string& name) {
  struct stat status {};
  const std::optional<Path> place = find(name);
  if (place && ::lstat(place->c_str(), &status) == 0 && status.st_uid == ::geteuid())
    remove_in_background(*place);
  ::unlink((options_.links / name).c_str());
  uses_.erase(name);
}

void ArrivalMemory::move_idle_to_disk() {
  if (move_.valid() && !is_ready(move_, Duration(0))) return;
  const std::lock_guard lock(mutex_);
  for (const std::string& name : list_directory(options_.links)) {
    const std::optional<Path> place = find(name);
    Use& use = uses_[name];
    if (!place || use.is_pinned || Clock::now() < use.idle_from) continue;
    use.idle_from = Clock::now() + kWaitAfterFailure;
    if (!std::filesystem::exists(*place)) return remove_locked(name);
    move_ = std::async(std::launch::async, [=, this] { move_to_disk(name, *place); });
    return;
  }
}

void ArrivalMemory::move_to_disk(const std::string& name, const Path& place) noexcept {
  const Path location = options_.snapshots / name;
  try {
    Snapshot snapshot = context_.places.resolve(place).open(Trust::kMustBeOurs);
    const auto writer = context_.places.resolve(location).create({.replace = true});
    ChunkStore store(context_.pipeline, *writer, Compression::kNever);
    store.copy_from(snapshot.chunks);
    writer->commit(snapshot.manifest, store.drain());

    const std::lock_guard lock(mutex_);
    if (!find(name)) return remove_tree(location);
    if (!uses_[name].is_pinned) remove_locked(name);
    log::event(fmt::format("moved {} from memory to the disk", name));
  } catch (const std::exception& error) {
    if (find(name)) log::event(fmt::format("{} stays in memory: {}", place.string(), error.what()));
  }
}

void remove_in_background(const Path& directory) {
  // An open file is freed only as it is closed.
  std::vector<UniqueFd> files;
  for (const std::string& file : list_directory(directory))
    files.push_back(try_open(directory / file, O_PATH | O_NOFOLLOW));
  remove_tree(directory);
  run_detached([files = std::move(files)]() mutable { files.clear(); });
}

}  // namespace ckpt
