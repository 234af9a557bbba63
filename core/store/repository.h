#pragma once

#include "core/pipeline/records.h"

namespace ckpt {

/// Whose snapshots may be opened. Restoring one runs its code.
enum class Trust { kAnyOwner, kMustBeOurs };

struct DestinationFacts {
  std::vector<Blocker> blockers;
  std::uint64_t free_bytes = 0;
  bool in_memory = false;
  bool replaces_directory = false;        ///< One is there, and the snapshot would take its name.
  std::uint32_t format = kFormatVersion;  ///< The latest that it knows.
};

struct CreateOptions {
  bool replace = false;
  /// Another snapshot of the repository, just written, that has most of this one's chunks. They
  /// were checked a moment ago and will be again as it is restored, so they need not be in between.
  std::string precopy;
  /// For a migration, the most that it will take. The snapshot then need not be durable at its
  /// commit, since the job's source stays whole until the job runs from it.
  std::uint64_t arriving_bytes = 0;
  /// In an object store, the address of an earlier snapshot there, whose chunks need no upload.
  std::string parent;
  /// For an encrypted one, which takes over only what this vouches for. It must outlive the sink.
  const Notary* notary = nullptr;
};

struct Listing {
  std::string name;
  Summary summary;
  std::string problem;        ///< If not empty, why there is no summary.
  bool hides_labels = false;  ///< It is encrypted, with a key that was not given.
};

/// Snapshots by name: in a directory, on a peer or in a bucket. Any thread may use it, and it must
/// outlive all that it returns.
class Repository {
 public:
  virtual ~Repository() = default;

  /// Where the snapshot is, as the user would spell it.
  virtual std::string address_of(const std::string& name) const = 0;
  /// Only what is in a directory on this host outlives ckpt for certain.
  virtual std::optional<Path> directory_of(const std::string& /*name*/) const { return {}; }

  /// Its committed snapshots whose names start with `prefix`, by name. It reads little of each.
  virtual std::vector<Listing> list(const std::string& prefix) = 0;
  /// Checks the manifest, the index and the packs' sizes. Refuses a name that has no snapshot.
  virtual Snapshot open(const std::string& name, Trust trust) = 0;
  /// Whether create() would succeed, and how much room there is. Changes nothing.
  virtual DestinationFacts examine(const std::string& name, bool replace) = 0;
  /// The snapshot appears, whole, at the sink's commit. A sink that is destroyed before then leaves
  /// nothing behind.
  virtual std::unique_ptr<SnapshotSink> create(const std::string& name,
                                               const CreateOptions& options) = 0;
  /// Deletes a snapshot and harms no other. Refuses anything else, and a suspended job's state.
  /// If `id` is not empty, also one that has another.
  virtual void remove(const std::string& name, const std::string& id) = 0;
  /// Removes what dead commands have left.
  virtual void sweep() = 0;
};

}  // namespace ckpt
