#pragma once

#include "core/store/collection.h"
#include "core/store/peer.h"
#include "core/store/snapshot_ref.h"

namespace ckpt {

/// A directory, `tcp://HOST:PORT/NAME`, `s3://BUCKET/NAME` or `-`, as the user gave it.
struct Location {
  enum class Kind { kDirectory, kPeer, kPipe, kBucket };

  Kind kind = Kind::kDirectory;
  Path directory;
  PeerAddress peer;
  std::string name;  ///< Empty where the peer or the bucket itself is meant.
  std::string bucket;

  /// As the user would spell it.
  std::string address() const;

  bool is_bare_peer() const { return kind == Kind::kPeer && name.empty(); }
};

/// How peers are to prove who they are.
struct Credentials {
  std::optional<Path> key_file;
  bool insecure = false;

  /// `address` with the key file. Throws a kUsage error if neither way was chosen.
  PeerAddress applied_to(PeerAddress address) const;
};

/// Absolute and without links, so that it means the same to a later command, from anywhere.
std::optional<Path> parse_path(const std::string& text);
std::optional<Location> parse_location(const std::string& text);

/// Turns what the user gave into a snapshot's reference. The kinds of storage are plugged in here.
struct LocationResolver {
  /// The snapshots that are subdirectories of a directory.
  std::function<std::shared_ptr<Repository>(const Path&)> directory;
  ReachPeer peer;
  std::function<std::unique_ptr<SnapshotRef>()> pipe;
  Credentials credentials;
  /// The snapshots directly under a folder of a bucket.
  std::function<std::shared_ptr<Repository>(const std::string& bucket, const std::string& folder)>
      bucket;

  /// Throws a kUsage error for a peer without a snapshot's name, or without credentials.
  std::unique_ptr<SnapshotRef> resolve(const Location& location) const;
  std::unique_ptr<SnapshotRef> resolve(const Path& snapshot_directory) const;
  /// The repository that has the snapshot at `location`, and its name there.
  std::pair<std::shared_ptr<Repository>, std::string> locate(const Location& location) const;
  /// All that is at `location`. Throws a kUsage error for a pipe.
  Collection collect(const Location& location) const;
};

}  // namespace ckpt
