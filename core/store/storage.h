#pragma once

#include "core/os/procfs.h"
#include "core/store/repository.h"

namespace ckpt {

/// A file that may grow by `budget` bytes when a snapshot's own place has failed.
struct RescueFile {
  Path path;
  std::uint64_t budget = 0;
  bool is_new = false;  ///< It is created when first needed, and must not exist before.
};

/// Decrypts a record of `pack` in place. False if it is damaged.
using OpenRecord = std::function<bool(MutableBytes record, const Path& pack)>;

/// Opens snapshot directories. Locations are absolute, with symbolic links resolved. An `id` names
/// the files of one writing of a snapshot; a copy has another.
class Storage {
 public:
  virtual ~Storage() = default;

  /// Names the key with which it encrypts; 0 for none.
  virtual std::uint64_t key_id() const { return 0; }

  /// Whether a snapshot could be put at `location`. Changes nothing.
  virtual DestinationFacts examine(const Path& location, bool replace) = 0;
  /// `dependants` may come to have their only GPU state there. While one of them lives, nothing
  /// replaces or sweeps the files before clean_up(). Sweeps first.
  virtual std::unique_ptr<SnapshotWriter> create(const Path& location, const std::string& id,
                                                 bool replace,
                                                 const std::vector<ProcessId>& dependants) = 0;
  /// The same for a spool, which is never committed.
  virtual std::unique_ptr<SnapshotWriter> create_spool(const Path& location, const std::string& id,
                                                       const std::vector<ProcessId>& dependants) {
    return create(location, id, false, dependants);
  }
  /// Removes the unfinished snapshots near `location` that nobody needs any more.
  virtual void sweep_beside(const Path& location) noexcept = 0;
  /// Removes what create() and commit() left besides a whole snapshot. Idempotent.
  virtual void clean_up(const Path& location, const std::string& id) noexcept = 0;
  /// Deletes the snapshot at `location`, if it is the one with this `id`.
  virtual void remove(const Path& location, const std::string& id) noexcept = 0;

  /// Checks the manifest, the index and the packs' sizes.
  virtual Snapshot open(const Path& location, Trust trust) = 0;

  /// A new name for a rescue file that salvage() finds and clean_up() removes.
  virtual Path rescue_path(const Path& location, const std::string& id) = 0;
  /// Appends each record to the first of `files` that takes it.
  virtual std::unique_ptr<RecordSink> open_rescue(std::vector<RescueFile> files) = 0;
  /// Finds, without an index, the records of snapshot `id` at `locations`, whether committed or
  /// not, and those in `files`. It passes over encrypted ones if `open` is null.
  virtual StoredChunks salvage(const std::vector<Path>& locations, const std::string& id,
                               const std::vector<Path>& files, const OpenRecord& open) = 0;
};

}  // namespace ckpt
