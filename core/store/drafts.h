#pragma once

#include "core/store/repository.h"

namespace ckpt {

/// A file that may grow by `budget` bytes when a draft's own directory has failed.
struct RescueFile {
  Path path;
  std::uint64_t budget = 0;
  bool is_new = false;  ///< It is created when first needed, and must not exist before.
};

/// Decrypts a record of `pack` in place. False if it is damaged.
using OpenRecord = std::function<bool(MutableBytes record, const Path& pack)>;

/// The files that each Draft leaves on this host, as a rollback or `recover` needs them. A draft
/// goes by its ID and by the directory that its snapshot was to be, absolute and without links.
class Drafts {
 public:
  virtual ~Drafts() = default;

  /// Names the key with which this command encrypts records; 0 for none.
  virtual std::uint64_t key_id() const { return 0; }

  /// Removes the drafts near `directory` that nobody needs any more.
  virtual void sweep_beside(const Path& directory) noexcept = 0;
  /// Removes all that a draft has left, other than its committed snapshot. Idempotent.
  virtual void clean_up(const Path& directory, const std::string& id) noexcept = 0;
  /// Deletes the snapshot at `directory`, if it was committed from this draft.
  virtual void remove(const Path& directory, const std::string& id) noexcept = 0;

  /// A new name for a rescue file that salvage() finds and clean_up() removes.
  virtual Path rescue_path(const Path& directory, const std::string& id) = 0;
  /// Appends each record to the first of `files` that takes it.
  virtual std::unique_ptr<RecordSink> open_rescue(std::vector<RescueFile> files) = 0;
  /// Finds, without an index, the records of draft `id` at `directories`, whether committed or
  /// not, and those in `files`. It passes over encrypted ones if `open` is null.
  virtual StoredChunks salvage(const std::vector<Path>& directories, const std::string& id,
                               const std::vector<Path>& files, const OpenRecord& open) = 0;
};

}  // namespace ckpt
