#pragma once

#include "core/store/peer.h"

namespace ckpt {

/// The address of the snapshot in a pipe, and what errors call it when it is read.
inline constexpr const char* kPipeAddress = "-";
inline constexpr const char* kPipeInputName = "the snapshot on standard input";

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

}  // namespace ckpt
