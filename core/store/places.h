#pragma once

#include "core/store/collection.h"
#include "core/store/location.h"
#include "core/store/snapshot_ref.h"

namespace ckpt {

/// Turns locations into repositories, and is a command's only way to them. It must outlive all that
/// it returns. Any thread may use it. None of its calls makes a connection, other than collect().
class Places {
 public:
  explicit Places(Credentials credentials = {}) : credentials_(std::move(credentials)) {}
  virtual ~Places() = default;

  /// Throws a kUsage error if `location` names no snapshot, or is a peer's without credentials.
  SnapshotRef resolve(const Location& location);
  /// A directory's sinks and snapshots may outlive the reference.
  SnapshotRef resolve(const Path& directory);
  /// All the snapshots that `location` stands for.
  Collection collect(const Location& location);
  /// Those in one of the Repository::folders() of `location`.
  Collection folder_in(Location location, const std::string& name);
  virtual Peer reach(const PeerAddress& address) = 0;

 protected:
  /// The snapshots directly in a directory or a bucket's folder, or all of a peer's or a pipe's.
  virtual std::shared_ptr<Repository> repository_at(const Location& folder) = 0;

  const Credentials credentials_;
};

}  // namespace ckpt
