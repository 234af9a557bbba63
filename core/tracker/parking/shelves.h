#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "core/format/hash.h"
#include "core/tracker/memory/gpus.h"
#include "core/tracker/sharing/descriptor.h"

namespace ckpt::tracker {

/// The encoded chunks of parked memory, by content. They lie in pinned RAM up to a limit, and
/// beyond it in files without names, which go with the process. Any thread may use it, but
/// keep_only() and shed() must not overlap with a transfer.
class Shelves {
 public:
  /// Where one payload is.
  struct Place {
    std::uint32_t shelf = 0;
    std::uint32_t offset = 0;
    std::uint32_t bytes = 0;
  };
  /// A stretch that one thread fills by itself, so that no two fault the same shelf in, or extend
  /// the same file. It is good until the next keep_only().
  using Cursor = Place;

  Shelves() = default;
  Shelves(const Shelves&) = delete;
  Shelves& operator=(const Shelves&) = delete;
  ~Shelves();

  /// Drops all other contents. From now on it takes no more RAM than `ram_bytes`, or than it has.
  void keep_only(std::vector<Hash> wanted, std::uint64_t ram_bytes);
  /// Gives back the RAM and the files that no content is in, and unpins the rest.
  void shed();
  /// The driver has unpinned what a context that has ended had pinned.
  void forget_context(void* context);

  std::optional<Place> find(Hash hash) const;
  /// Finds room for a payload, which counts once note() has named it.
  Failure take(Cursor& cursor, std::uint32_t bytes, Place& place);
  void note(Hash hash, Place place);

  /// Empty if it is in a file. Otherwise it is pinned, if the driver has room for that.
  MutableBytes memory_of(Place place, const Gpu& gpu);
  /// `buffer` is aligned to a page, and reaches to the end of the payload's last page.
  Failure write(Place place, const std::byte* buffer) const;
  Failure read(Place place, std::byte* buffer) const;

  std::uint64_t ram_bytes() const { return ram_bytes_; }
  std::uint64_t spilled_bytes() const { return spilled_bytes_; }

 private:
  struct Shelf {
    std::uint32_t size = 0;
    std::byte* memory = nullptr;
    Descriptor file{-1};
    void* pinned_in = nullptr;
    bool is_pin_tried = false;
  };

  Failure take_stretch(Cursor& cursor, std::uint32_t bytes);
  Failure add_shelf(bool is_in_ram, Cursor& cursor);
  void remove(Shelf& shelf);
  int file_of(Place place) const;

  mutable std::mutex mutex_;
  std::map<std::uint32_t, Shelf> shelves_;
  std::uint32_t last_shelf_ = 0;
  std::map<Hash, Place> places_;
  std::vector<Place> holes_;
  std::uint64_t ram_limit_ = 0;
  std::atomic<std::uint64_t> ram_bytes_ = 0;
  std::atomic<std::uint64_t> spilled_bytes_ = 0;
};

}  // namespace ckpt::tracker
