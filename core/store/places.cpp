#include "core/store/places.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>

namespace ckpt {

SnapshotRef Places::resolve(const Location& location) {
  using enum Location::Kind;
  if (location.kind == kDirectory) return resolve(location.directory);
  if (location.kind == kPipe) return {repository_at(location)};
  if (location.name.empty()) {
    throw Error(Outcome::kUsage, location.address() + " names no snapshot",
                fmt::format("Add a name, as in {}/snap.", location.address()));
  }
  if (location.kind == kPeer) return {collect(location).repository(), location.name};
  const Path key = location.name;
  return {repository_at({.kind = kBucket, .name = key.parent_path(), .bucket = location.bucket}),
          key.filename()};
}

SnapshotRef Places::resolve(const Path& directory) {
  return {repository_at({.directory = directory.parent_path()}), directory.filename()};
}

Collection Places::folder_in(Location location, const std::string& name) {
  if (location.kind == Location::Kind::kDirectory) {
    location.directory /= name;
  } else {
    location.name += (location.name.empty() ? "" : "/") + name;
  }
  return {repository_at(location), ""};
}

Collection Places::collect(const Location& location) {
  using enum Location::Kind;
  if (location.kind == kPeer) {
    return {repository_at({.kind = kPeer, .peer = credentials_.applied_to(location.peer)}),
            location.name};
  }
  if (location.kind == kBucket && !location.name.empty()) {
    const auto [folder, name] = resolve(location);
    if (!folder->listings_of(name).empty()) return {folder, name};
  } else if (location.kind == kDirectory &&
             ::access((location.directory / "manifest.json").c_str(), F_OK) == 0) {
    const auto [folder, name] = resolve(location);
    return {folder, name};
  }
  return {repository_at(location), ""};
}

}  // namespace ckpt
