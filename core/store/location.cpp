#include "core/store/location.h"

#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/base/log.h"

namespace ckpt {

namespace {

// `resume` deletes its directory, and the next `suspend` may come through the same link. Another
// user's link must not choose where root creates one.
Path past_dangling_link(const Path& path) {
  struct stat link {};
  if (::lstat(path.c_str(), &link) != 0 || !S_ISLNK(link.st_mode) || link.st_uid != ::geteuid())
    return path;
  std::error_code error;
  const Path target = std::filesystem::weakly_canonical(
      path.parent_path() / std::filesystem::read_symlink(path, error), error);
  return error ? path : target.has_filename() ? target : target.parent_path();
}

// Such as "node2:7070/snap" or "tcp:/node2:7070/snap", which are also names of directories.
void warn_if_meant_for_a_peer(const std::string& text) {
  const std::string first = text.substr(0, text.find('/'));
  const std::optional<PeerAddress> address = parse_host_and_port(first);
  if ((first == "tcp:" || (address && address->port >= 1024)) &&
      ::access(first.c_str(), F_OK) != 0) {
    log::note(
        fmt::format("{} is taken as a directory here; another node is tcp://HOST:PORT/NAME", text));
  }
}

}  // namespace

PeerAddress Credentials::applied_to(PeerAddress address) const {
  if (!key_file && !insecure) {
    throw Error(Outcome::kUsage, "talking to another node needs a key",
                "Make one with `ckpt keygen FILE` and give it to both ends with --key-file or "
                "CKPT_KEY_FILE, or give both --insecure.");
  }
  address.key_file = insecure ? Path() : *key_file;
  return address;
}

std::optional<Path> parse_path(const std::string& text) {
  if (text.empty() || text == "-" || text.find("://") != std::string::npos) return std::nullopt;
  std::error_code error;
  const Path given = std::filesystem::absolute(text, error);
  // What /proc links to, such as a namespace or a pipe, often has no other name.
  if (given.string().starts_with("/proc/") && std::filesystem::is_symlink(given, error))
    return given;
  Path path = std::filesystem::weakly_canonical(given, error);
  if (error) path = given.lexically_normal();
  return past_dangling_link(path.has_filename() ? path : path.parent_path());
}

std::optional<Location> parse_location(const std::string& text) {
  constexpr std::string_view kScheme = "tcp://";
  if (text == "-") return Location{Location::Kind::kPipe};
  if (const std::optional<Path> path = parse_path(text)) {
    warn_if_meant_for_a_peer(text);
    return Location{Location::Kind::kDirectory, *path};
  }
  if (!trimmed(text).starts_with(kScheme)) return std::nullopt;
  std::string rest(trimmed(text).substr(kScheme.size()));
  while (rest.ends_with('/')) rest.pop_back();
  const std::size_t slash = std::min(rest.find('/'), rest.size());
  const std::optional<PeerAddress> peer = parse_host_and_port(rest.substr(0, slash));
  if (!peer || peer->host.empty() || peer->port == 0) return std::nullopt;
  return Location{Location::Kind::kPeer, {}, *peer, rest.substr(std::min(slash + 1, rest.size()))};
}

std::unique_ptr<SnapshotRef> LocationResolver::resolve(const Location& location) const {
  if (location.kind == Location::Kind::kDirectory) return resolve(location.directory);
  if (location.kind == Location::Kind::kPipe) return pipe();
  if (location.is_bare_peer()) {
    throw Error(Outcome::kUsage, location.peer.name() + " names no snapshot",
                fmt::format("Add a name, as in {}/snap.", location.peer.name()));
  }
  return snapshot_in(peer(credentials.applied_to(location.peer)), location.name);
}

std::unique_ptr<SnapshotRef> LocationResolver::resolve(const Path& snapshot_directory) const {
  return snapshot_in(directory(snapshot_directory.parent_path()), snapshot_directory.filename());
}

Collection LocationResolver::collect(const Location& location) const {
  if (location.kind == Location::Kind::kPipe) {
    throw Error(Outcome::kUsage, "a pipe holds no more than one snapshot, and keeps none",
                "Give a directory or a server.");
  }
  if (location.kind == Location::Kind::kPeer)
    return {peer(credentials.applied_to(location.peer)), location.name};
  const Path& path = location.directory;
  const bool is_snapshot = ::access((path / "manifest.json").c_str(), F_OK) == 0;
  return is_snapshot ? Collection(directory(path.parent_path()), path.filename())
                     : Collection(directory(path), "");
}

}  // namespace ckpt
