#include "core/job/group/rejoining.h"

#include <fmt/core.h>

#include "core/base/ranges.h"
#include "core/base/wait.h"
#include "core/format/json_fields.h"
#include "core/job/group/links.h"
#include "core/os/ip_address.h"
#include "core/os/socket_diagnostics.h"

namespace ckpt {

struct ClearNode {
  std::string snapshot_id;
  KnownAt known_at;
};

template <typename Visit>
void fields(ClearNode& node, Visit visit) {
  visit("snapshot", node.snapshot_id);
  visit("addresses", node.known_at.addresses);
  visit("ports", node.known_at.ports);
}

namespace {

// The kernel tries for about 100 s to close a connection whose peer has vanished.
constexpr Duration kOldConnectionPatience = std::chrono::seconds(120);

Error foreign_part(unsigned rank) {
  return {Outcome::kDamaged, fmt::format("the part of node {} is of another snapshot", rank),
          "Do not copy or rename the parts of a series one by one.", ErrorId::kDamaged};
}

KnownAt known_at(const Manifest& manifest, const NewAddresses& moved) {
  KnownAt node{manifest.group.former_addresses};
  const auto add = [](auto& list, const auto& one) {
    if (std::ranges::count(list, one) == 0) list.push_back(one);
  };
  add(node.addresses, manifest.group.addresses[manifest.group.rank]);
  for (const auto& [former, present] : moved.own) add(node.addresses, former);
  for (const Listener& listener : manifest.listeners) {
    if (listener.port != 0) add(node.ports, listener.port);
  }
  return node;
}

}  // namespace

std::optional<Blocker> other_node_count(const Manifest& manifest, std::size_t nodes) {
  const std::size_t saved = std::max<std::size_t>(manifest.group.addresses.size(), 1);
  if (saved == nodes) return std::nullopt;
  return Blocker{0,
                 fmt::format("the snapshot is of a job on {} node{}, and not on {}", saved,
                             saved == 1 ? "" : "s", nodes),
                 fmt::format("Continue it with `ckpt run --to SERIES --nodes {}`{}.", saved,
                             saved == 1 ? "" : " on each"),
                 ErrorId::kSeveralNodes};
}

Rejoining::Rejoining(const Context& context, const Seat& seat, Manifest& manifest,
                     const Surroundings& surroundings)
    : context_(context),
      manifest_(manifest),
      council_(context, seat),
      network_(Namespaces::create({.network = surroundings.network})),
      address_books_(address_books_for(surroundings.bundle)) {
  if (const auto blocker = other_node_count(manifest, seat.addresses.size()))
    throw Error({*blocker});
  if (manifest.group.rank != seat.rank) throw foreign_part(seat.rank);
  const std::string& before = manifest.group.addresses[seat.rank];
  if (is_ipv6(before) != is_ipv6(seat.addresses[seat.rank])) {
    throw Error({{0,
                  fmt::format("{} was at {}, which is of another IP version",
                              node_name(seat.rank, seat.addresses), before),
                  "Give it a --node-address of that version.", ErrorId::kNetworkUnusable}});
  }
  network_.run([&] { addresses_ = new_addresses(manifest, seat.addresses); });
  known_at_ = known_at(manifest, addresses_);
  const auto move = [this](Listener& listener) {
    if (const auto found = addresses_.own.find(listener.address); found != addresses_.own.end())
      listener.address = found->second;
  };
  std::ranges::for_each(manifest.listeners, move);
  std::ranges::for_each(manifest.listening_sockets, move, &ListeningSocket::at);
}

// What the job's earlier copy had left to send would reach the new copy's peer.
void Rejoining::await_end_of_old_connections(const std::vector<TcpEnds>& connections) const {
  const std::set wanted(connections.begin(), connections.end());
  const char* subject = "the kernel to close the job's earlier connections";
  const Clock::time_point start = Clock::now();
  const auto are_gone = [&] {
    if (std::ranges::none_of(SocketDiagnostics().ownerless_connections(),
                             [&](const TcpEnds& ends) { return wanted.contains(ends); }))
      return true;
    if (Clock::now() - start < kOldConnectionPatience) return false;
    throw Error(Outcome::kUndone, fmt::format("gave up waiting for {}", subject),
                "`ss -tan` shows them. Try again once they are gone.", ErrorId::kTimeout);
  };
  poll_until(are_gone, subject, context_.cancellation(), 10 * kPollInterval);
}

const NewAddresses& Rejoining::clear_way() {
  const std::vector<TcpEnds> connections = transformed(addresses_.links, &NodeLink::ends);
  network_.run([&] { await_end_of_old_connections(connections); });
  const auto decide = [this](const Council::Texts& texts) {
    const std::vector<ClearNode> nodes = transformed(texts, parse_as<ClearNode>);
    const auto other =
        std::ranges::mismatch(nodes, manifest_.group.parts, {}, &ClearNode::snapshot_id).in1;
    if (other != nodes.end()) throw foreign_part(static_cast<unsigned>(other - nodes.begin()));
    return Council::Texts(nodes.size(), connection_lines(transformed(nodes, &ClearNode::known_at),
                                                         council_.seat().addresses));
  };
  connection_lines_ = council_.meet(
      Memo::Step::kClear, to_json_value(ClearNode{manifest_.id, known_at_}).dump(), decide);
  // Not sooner, since an old connection on another node needs this host's reset in order to end.
  guard_.hold(connections);
  return addresses_;
}

void Rejoining::note_processes(ProcessId top, const PidMap& pids) {
  pids_ = pids;
  write_address_book(address_books_, manifest_.group.address_book, top, known_at_,
                     council_.seat().addresses[council_.seat().rank], connection_lines_);
}

void Rejoining::open() {
  if (std::exchange(is_open_, true)) return;
  context_.monitor().begin_phase("meet", "peer");
  council_.meet(Memo::Step::kBuilt);
  guard_.open();
  for (const NodeLink& link : addresses_.links) ask_peer(pids_.at(link.pid), link.fd);
}

}  // namespace ckpt
