#include "core/job/group/links.h"

#include <fmt/core.h>

#include "core/job/group/council.h"
#include "core/os/ip_address.h"

namespace ckpt {
namespace {

std::string connection_name(const TcpEnds& ends) {
  return fmt::format("the connection from port {} of {} to port {} of {}", ends.near.port,
                     ends.near.address, ends.far.port, ends.far.address);
}

class EndFinder {
 public:
  EndFinder(const std::vector<DumpedPart>& parts, const std::vector<std::string>& addresses) {
    for (unsigned rank = 0; rank < parts.size(); ++rank) {
      ranks_[addresses.at(rank)] = rank;
      for (const OuterEnd& end : parts[rank].ends) ends_[end.link.ends] = {rank, &end};
      ownerless_.insert(parts[rank].ownerless.begin(), parts[rank].ownerless.end());
    }
    // A node may use more of its addresses than the one that it has given.
    for (const auto& [ends, end] : ends_) {
      if (!ends.near.address.starts_with("127.") && ends.near.address != "::1")
        ranks_.emplace(ends.near.address, end.first);
    }
  }

  // NCCL's ranks connect, send and close, and so neither end need belong to a process.
  void refuse_unaccepted(const DumpedPart& part, unsigned rank) const {
    for (const TcpEnds& ends : part.ownerless) {
      const auto node = ranks_.find(ends.far.address);
      if (node != ranks_.end() && node->second != rank &&
          std::ranges::count(part.ports, ends.near.port) > 0)
        throw unsteady(ends, "was being opened or closed");
    }
  }

  // Nothing if `end` leads out of the job.
  std::optional<unsigned> far_rank_of(const OuterEnd& end) const {
    const TcpEnds& ends = end.link.ends;
    const auto node = ranks_.find(ends.far.address);
    if (end.position.is_opening) {
      if (node != ranks_.end()) throw unsteady(ends, "was being opened");
      return std::nullopt;
    }
    if (const auto far = ends_.find(ends.mirrored()); far != ends_.end()) {
      const auto& [rank, other] = far->second;
      if (!end.position.fits(other->position)) throw unsteady(ends, "carried data");
      return rank;
    }
    // Its peer has closed it, and what that had sent may be yet to be read.
    if (end.position.has_all_input)
      return node == ranks_.end() ? std::nullopt : std::optional(node->second);
    if (ownerless_.contains(ends.mirrored())) throw unsteady(ends, "was being opened or closed");
    return std::nullopt;
  }

 private:
  std::map<std::string, unsigned> ranks_;
  std::map<TcpEnds, std::pair<unsigned, const OuterEnd*>> ends_;
  std::set<TcpEnds> ownerless_;
};

}  // namespace

Error unsteady(const TcpEnds& ends, const char* how) {
  return {Outcome::kUndone, fmt::format("{} {} during the save", connection_name(ends), how),
          "Nothing is needed, unless the next saves fail in the same way.", ErrorId::kJobChanged};
}

std::vector<std::vector<NodeLink>> pair_ends(const std::vector<DumpedPart>& parts,
                                             const std::vector<std::string>& addresses) {
  const EndFinder finder(parts, addresses);
  std::vector<std::vector<NodeLink>> links(parts.size());
  for (unsigned rank = 0; rank < parts.size(); ++rank) {
    finder.refuse_unaccepted(parts[rank], rank);
    for (const OuterEnd& end : parts[rank].ends) {
      const std::optional<unsigned> far_rank = finder.far_rank_of(end);
      if (!far_rank) continue;
      links[rank].emplace_back(end.link).rank = *far_rank;
      if (is_ipv6(end.link.ends.near.address) == is_ipv6(addresses[rank])) continue;
      throw Error(Outcome::kUndone,
                  fmt::format("{} is of another IP version than the address of {}",
                              connection_name(end.link.ends), node_name(rank, addresses)),
                  "Give each node a --node-address of the version that the job uses.",
                  ErrorId::kNetworkUnusable);
    }
  }
  return links;
}

NewAddresses new_addresses(const Manifest& manifest, const std::vector<std::string>& addresses) {
  const GroupInfo& group = manifest.group;
  const std::string& own = addresses.at(group.rank);
  const auto has_moved = [&](unsigned rank) { return group.addresses[rank] != addresses[rank]; };
  NewAddresses changed{.links = group.links};
  for (NodeLink& link : changed.links) {
    if (!has_moved(group.rank) && !has_moved(link.rank)) continue;
    link.ends.near.address = own;
    link.ends.far.address = addresses[link.rank];
  }
  if (has_moved(group.rank)) changed.own[group.addresses[group.rank]] = own;
  for (const Listener& listener : manifest.listeners) {
    if (listener.port != 0 && is_ipv6(listener.address) == is_ipv6(own) &&
        is_foreign_address(listener.address))
      changed.own[listener.address] = own;
  }
  return changed;
}

}  // namespace ckpt
