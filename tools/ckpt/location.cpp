#include "tools/ckpt/location.h"

#include <fmt/core.h>

#include "io/pipe_place.h"
#include "transport/protocol.h"

namespace ckpt {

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
  return path.has_filename() ? path : path.parent_path();
}

std::optional<Location> parse_location(const std::string& text) {
  constexpr std::string_view kScheme = "tcp://";
  if (text == "-") return Location{Location::Kind::kPipe};
  if (const std::optional<Path> path = parse_path(text))
    return Location{Location::Kind::kDirectory, *path};
  if (!text.starts_with(kScheme)) return std::nullopt;
  std::string rest = text.substr(kScheme.size());
  while (rest.ends_with('/')) rest.pop_back();
  const std::size_t slash = std::min(rest.find('/'), rest.size());
  const std::optional<PeerAddress> peer = parse_host_and_port(rest.substr(0, slash));
  if (!peer || peer->host.empty() || peer->port == 0) return std::nullopt;
  return Location{Location::Kind::kPeer, {}, *peer, rest.substr(std::min(slash + 1, rest.size()))};
}

OpenLocation::OpenLocation(const Context& context, const Location& location,
                           const Credentials& credentials) {
  if (location.kind == Location::Kind::kDirectory) {
    place_ = directory_place(context.storage, location.directory);
  } else if (location.kind == Location::Kind::kPipe) {
    place_ = pipe_place(context.storage, context.pipeline,
                        context.settings.spool.value_or(kUsualDiskSpool));
  } else if (location.name.empty()) {
    throw Error(Outcome::kUsage, location.peer.name() + " names no snapshot",
                fmt::format("Add a name, as in {}/snap.", location.peer.name()));
  } else {
    peer_ = context.reach_peer(credentials.applied_to(location.peer));
    place_ = peer_->place(location.name, "");
  }
}

}  // namespace ckpt
