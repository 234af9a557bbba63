#pragma once

#include "core/job/context.h"

namespace ckpt {

/// A directory, `tcp://HOST:PORT/NAME` or `-`, as the user gave it.
struct Location {
  enum class Kind { kDirectory, kPeer, kPipe };

  Kind kind = Kind::kDirectory;
  Path directory;
  PeerAddress peer;
  std::string name;  ///< Empty where the peer itself is meant.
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

/// The snapshot at a location, and the connections that it takes.
class OpenLocation {
 public:
  OpenLocation(const Context& context, const Location& location, const Credentials& credentials);

  Place& operator*() const { return *place_; }
  Place* operator->() const { return place_.get(); }

 private:
  std::unique_ptr<Peer> peer_;
  std::unique_ptr<Place> place_;
};

}  // namespace ckpt
