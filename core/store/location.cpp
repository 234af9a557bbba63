#include "core/store/location.h"

#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "core/base/log.h"

namespace ckpt {

namespace {

// The library resolves links only up to the first part that is missing, and a ".." after that can
// lead back to more of them.
Path without_links(Path path) {
  constexpr int kRoundsMax = 40;
  for (int round = 0; round < kRoundsMax; ++round) {
    std::error_code error;
    Path resolved = std::filesystem::weakly_canonical(path, error);
    if (error) resolved = path.lexically_normal();
    if (!resolved.has_filename()) resolved = resolved.parent_path();
    if (std::exchange(path, resolved) == resolved) break;
  }
  return path;
}

// `resume` deletes its directory, and the next `suspend` may come through the same link. Another
// user's link must not choose where root creates one.
Path past_dangling_link(const Path& path) {
  const struct stat link = lstat_of(path);
  if (!S_ISLNK(link.st_mode) || link.st_uid != ::geteuid()) return path;
  const Path target = link_target(path);
  return target.empty() ? path : without_links(path.parent_path() / target);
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

// Servers and tools take empty parts and dots in a key in different ways.
std::optional<Location> parse_bucket_location(std::string_view text) {
  constexpr std::size_t kKeyBytesMax = 900;  // S3's 1024, less the names of our objects
  while (text.ends_with('/')) text.remove_suffix(1);
  const std::string_view bucket = text.substr(0, text.find('/'));
  const std::string parts = fmt::format("/{}/", text);
  if (!is_made_of(bucket, ".-_") || text.size() - bucket.size() > kKeyBytesMax ||
      printable(text) != text)
    return std::nullopt;
  for (const char* part : {"//", "/./", "/../"}) {
    if (parts.find(part) != std::string::npos) return std::nullopt;
  }
  return Location{.kind = Location::Kind::kBucket,
                  .name = std::string(text.substr(std::min(bucket.size() + 1, text.size()))),
                  .bucket = std::string(bucket)};
}

}  // namespace

std::string Location::address() const {
  if (kind == Kind::kDirectory) return directory;
  if (kind == Kind::kPipe) return kPipeAddress;
  return (kind == Kind::kPeer ? peer.name() : "s3://" + bucket) + (name.empty() ? "" : "/" + name);
}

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
  Path given = std::filesystem::absolute(text, error);
  // What /proc links to, such as a namespace or a pipe, often has no other name.
  if (given.string().starts_with("/proc/") && std::filesystem::is_symlink(given, error))
    return given;
  return past_dangling_link(without_links(given));
}

std::optional<Location> parse_location(const std::string& text) {
  constexpr std::string_view kScheme = "tcp://";
  if (text == kPipeAddress) return Location{Location::Kind::kPipe};
  // Path libraries make this of "s3://", and the snapshot would stay on the node that it is to
  // outlive.
  if (text.starts_with("s3:/") && !text.starts_with("s3://") && ::access("s3:", F_OK) != 0)
    return std::nullopt;
  if (const std::optional<Path> path = parse_path(text)) {
    warn_if_meant_for_a_peer(text);
    return Location{Location::Kind::kDirectory, *path};
  }
  if (trimmed(text).starts_with("s3://")) return parse_bucket_location(trimmed(text).substr(5));
  if (!trimmed(text).starts_with(kScheme)) return std::nullopt;
  std::string rest(trimmed(text).substr(kScheme.size()));
  while (rest.ends_with('/')) rest.pop_back();
  const std::size_t slash = std::min(rest.find('/'), rest.size());
  const std::optional<PeerAddress> peer = parse_host_and_port(rest.substr(0, slash));
  if (!peer || peer->host.empty() || peer->port == 0) return std::nullopt;
  return Location{Location::Kind::kPeer, {}, *peer, rest.substr(std::min(slash + 1, rest.size()))};
}

}  // namespace ckpt
