#pragma once

#include <atomic>
#include <map>
#include <optional>
#include <vector>

#include "core/tracker/sharing/shared_file.h"

namespace ckpt::tracker {

/// Events between processes. The driver's own would not be the same event after a restore, so each
/// is an ordinary event and a slot in a shared table, where streams write and await numbers. Not
/// thread-safe, except for is_empty().
class SharedEvents {
 public:
  /// Records are numbered. They can finish out of order, so each has a word of its own.
  struct Slot {
    std::atomic<std::uint32_t> last_record;
    std::array<std::atomic<std::uint32_t>, 31> finished;

    std::atomic<std::uint32_t>& word_of(std::uint32_t record) {
      return finished[record % finished.size()];
    }
    bool has_finished(std::uint32_t record) {
      return static_cast<std::int32_t>(word_of(record) - record) >= 0;
    }
  };

  struct Event {
    Slot* slot;  ///< Null for one that the driver has opened.
    std::optional<std::uint32_t> own_slot;
    /// If this is the slot's last, the ordinary event says all that there is to say.
    std::uint32_t own_record;
  };

  /// These need a context.
  Failure add_own(void* event);
  /// The lender's table must be there.
  Failure add_opened(void* event, std::uint64_t lender, std::uint64_t slot);
  void add_drivers(void* event);
  Event* find(void* event);
  void remove(void* event);
  bool is_empty() const { return count_ == 0; }

  /// A descriptor, or -1 before the first event.
  int own_table() const { return own_file_.get(); }
  bool has_table(std::uint64_t lender) const { return tables_.contains(lender); }
  /// It stays for good, since a stream may be waiting on it at any time.
  Failure add_table(std::uint64_t lender, int fd);

 private:
  void add(void* event, const Event& entry);

  Descriptor own_file_{-1};
  std::map<std::uint64_t, Slot*> tables_;  // by lender; ours is 0
  std::vector<bool> is_taken_;
  std::uint32_t next_slot_ = 0;
  std::map<void*, Event> events_;
  std::atomic<std::size_t> count_ = 0;
};

}  // namespace ckpt::tracker
