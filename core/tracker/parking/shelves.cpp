#include "core/tracker/parking/shelves.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>

#include "core/tracker/parking/settings.h"

namespace ckpt::tracker {
namespace {

constexpr std::uint32_t kRamShelfBytes = 64 * kMiB;
// CRIU saves a file without a name only up to 1 GiB.
constexpr std::uint32_t kFileShelfBytes = 512 * kMiB;
constexpr std::uint32_t kPage = 4 * kKiB;

std::uint32_t in_pages(std::uint32_t bytes) { return (bytes + kPage - 1) / kPage * kPage; }

Failure spill_failure(int error_number) {
  return {parking::kCannotSpill, ::strerrordesc_np(error_number)};
}

int open_spill_file() {
  const parking::Meeting& meeting = share_settings().meeting;
  const bool is_default = meeting.spill[0] == '\0';
  if (is_default && !parking::make_own_directory(meeting.directory.data())) return -1;
  std::array<char, PATH_MAX + 32> path{};
  static_cast<void>(std::snprintf(path.data(), path.size(), "%s/parked-XXXXXX",
                                  (is_default ? meeting.directory : meeting.spill).data()));
  const int fd = ::mkostemp(path.data(), O_CLOEXEC);
  if (fd < 0) return -1;
  ::unlink(path.data());
  // The page cache would take the RAM that the spill is to save. Some file systems insist on it.
  ::fcntl(fd, F_SETFL, O_DIRECT);
  return fd;
}

template <typename Call, typename Byte>
Failure transfer_all(Call call, int fd, Byte* buffer, Shelves::Place place) {
  for (std::size_t done = 0; done < in_pages(place.bytes);) {
    const ssize_t count = call(fd, buffer + done, in_pages(place.bytes) - done,
                               static_cast<off_t>(place.offset + done));
    if (count <= 0) return spill_failure(count < 0 ? errno : EIO);
    done += static_cast<std::size_t>(count);
  }
  return {};
}

}  // namespace

Shelves::~Shelves() {
  for (auto& [number, shelf] : shelves_) remove(shelf);
}

void Shelves::remove(Shelf& shelf) {
  if (shelf.memory == nullptr) return;
  ::munmap(shelf.memory, shelf.size);
  ram_bytes_ -= shelf.size;
}

void Shelves::keep_only(std::vector<Hash> wanted, std::uint64_t ram_bytes) {
  std::ranges::sort(wanted);
  const std::lock_guard lock(mutex_);
  ram_limit_ = ram_bytes;
  std::erase_if(
      places_, [&](const auto& entry) { return !std::ranges::binary_search(wanted, entry.first); });
  std::vector<Place> used;
  spilled_bytes_ = 0;
  for (const auto& [hash, place] : places_) {
    used.push_back(place);
    if (shelves_.find(place.shelf)->second.memory == nullptr) spilled_bytes_ += place.bytes;
  }
  for (auto& [number, shelf] : shelves_) {
    used.push_back({number, shelf.size, 0});
    shelf.is_pin_tried = false;
  }
  std::ranges::sort(used, {}, [](Place place) { return std::pair(place.shelf, place.offset); });
  holes_.clear();
  Place end;
  for (const Place place : used) {
    if (place.shelf != end.shelf) end = {place.shelf};
    if (end.offset < place.offset)
      holes_.push_back({end.shelf, end.offset, place.offset - end.offset});
    end.offset = place.offset + in_pages(place.bytes);
  }
}

void Shelves::shed() {
  const std::lock_guard lock(mutex_);
  for (auto& [number, shelf] : shelves_) {
    if (shelf.pinned_in != nullptr && !driver().set_context(shelf.pinned_in))
      driver().unpin(shelf.memory).ignore();
    shelf.pinned_in = nullptr;
  }
  for (const Place hole : std::exchange(holes_, {})) {
    Shelf& shelf = shelves_.find(hole.shelf)->second;
    if (hole.bytes == shelf.size) {
      remove(shelf);
      shelves_.erase(hole.shelf);
    } else if (shelf.memory != nullptr) {
      ::madvise(shelf.memory + hole.offset, hole.bytes, MADV_DONTNEED);
    }
  }
}

void Shelves::forget_context(void* context) {
  const std::lock_guard lock(mutex_);
  for (auto& [number, shelf] : shelves_) {
    if (shelf.pinned_in != context) continue;
    shelf.pinned_in = nullptr;
    shelf.is_pin_tried = false;
  }
}

std::optional<Shelves::Place> Shelves::find(Hash hash) const {
  const std::lock_guard lock(mutex_);
  const auto entry = places_.find(hash);
  return entry != places_.end() ? std::optional(entry->second) : std::nullopt;
}

Failure Shelves::add_shelf(bool is_in_ram, Cursor& cursor) {
  Shelf shelf{kFileShelfBytes};
  if (is_in_ram) {
    shelf.size = static_cast<std::uint32_t>(
        std::min<std::uint64_t>(kRamShelfBytes, (ram_limit_ - ram_bytes_) / kPage * kPage));
    void* mapped =
        ::mmap(nullptr, shelf.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return {kNoHostResources, "mmap"};
    shelf.memory = static_cast<std::byte*>(mapped);
    ::madvise(mapped, shelf.size, MADV_HUGEPAGE);
    // A fork would copy what is pinned.
    ::madvise(mapped, shelf.size, MADV_DONTFORK);
    ram_bytes_ += shelf.size;
  } else {
    shelf.file = Descriptor(open_spill_file());
    if (shelf.file.get() < 0) return spill_failure(errno);
  }
  cursor = {++last_shelf_, 0, shelf.size};
  shelves_.emplace(last_shelf_, std::move(shelf));
  return {};
}

Failure Shelves::take_stretch(Cursor& cursor, std::uint32_t bytes) {
  std::unique_lock lock(mutex_);
  for (const bool is_in_ram : {true, false}) {
    const auto hole = std::ranges::find_if(holes_, [&](Place one) {
      return one.bytes >= bytes &&
             (shelves_.find(one.shelf)->second.memory != nullptr) == is_in_ram;
    });
    if (hole != holes_.end()) {
      cursor = *hole;
      holes_.erase(hole);
      return {};
    }
    if (!is_in_ram) break;
    if (ram_bytes_ + bytes > ram_limit_ || add_shelf(true, cursor)) continue;
    std::byte* const memory = shelves_.find(cursor.shelf)->second.memory;
    lock.unlock();
    // The driver would fault them in too, but for one thread at a time.
    ::madvise(memory, cursor.bytes, MADV_POPULATE_WRITE);
    return {};
  }
  return add_shelf(false, cursor);
}

Failure Shelves::take(Cursor& cursor, std::uint32_t bytes, Place& place) {
  const std::uint32_t room = in_pages(bytes);
  if (cursor.bytes < room) {
    CKPT_TRY(take_stretch(cursor, room));
  }
  place = {cursor.shelf, cursor.offset, bytes};
  cursor.offset += room;
  cursor.bytes -= room;
  return {};
}

void Shelves::note(Hash hash, Place place) {
  const std::lock_guard lock(mutex_);
  places_.emplace(hash, place);
  if (shelves_.find(place.shelf)->second.memory == nullptr) spilled_bytes_ += place.bytes;
}

MutableBytes Shelves::memory_of(Place place, const Gpu& gpu) {
  const std::lock_guard lock(mutex_);
  Shelf& shelf = shelves_.find(place.shelf)->second;
  if (shelf.memory == nullptr) return {};
  if (shelf.pinned_in == nullptr && !std::exchange(shelf.is_pin_tried, true) &&
      !driver().set_context(gpu.context) && !driver().pin(shelf.memory, shelf.size, kForEveryGpu)) {
    shelf.pinned_in = gpu.context;
  }
  return {shelf.memory + place.offset, place.bytes};
}

int Shelves::file_of(Place place) const {
  const std::lock_guard lock(mutex_);
  return shelves_.find(place.shelf)->second.file.get();
}

Failure Shelves::write(Place place, const std::byte* buffer) const {
  return transfer_all(::pwrite, file_of(place), buffer, place);
}

Failure Shelves::read(Place place, std::byte* buffer) const {
  return transfer_all(::pread, file_of(place), buffer, place);
}

}  // namespace ckpt::tracker
