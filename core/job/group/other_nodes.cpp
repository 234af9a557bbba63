#include "core/job/group/other_nodes.h"

#include "core/base/ranges.h"
#include "core/format/json_fields.h"
#include "core/job/group/address_book.h"
#include "core/job/group/links.h"
#include "core/job/preflight/far_ranks.h"
#include "core/os/socket_diagnostics.h"

namespace ckpt {

template <typename Visit>
void fields(OuterEnd& end, Visit visit) {
  visit("link", end.link);
  visit("kept_from", end.position.kept_from);
  visit("sent_to", end.position.sent_to);
  visit("received_to", end.position.received_to);
  visit("opening", end.position.is_opening);
  visit("all_input", end.position.has_all_input);
}

template <typename Visit>
void fields(DumpedPart& part, Visit visit) {
  visit("snapshot", part.snapshot_id);
  visit("ends", part.ends);
  visit("ownerless", part.ownerless);
  visit("ports", part.ports);
}

namespace {

DumpedPart dumped_part(pid_t root, const JobResources& frozen, const std::string& snapshot_id) {
  DumpedPart part{snapshot_id};
  Namespaces::of(root).run([&] { part.ownerless = SocketDiagnostics().ownerless_connections(); });
  for (const JobSocket& socket : frozen.sockets.all) {
    if (socket.is_listening && socket.near.port != 0) part.ports.push_back(socket.near.port);
  }
  for (const JobSocket& socket : frozen.sockets.all) {
    const auto position = frozen.tcp_positions.find(socket.inode());
    if (!socket.has_outer_peer() || position == frozen.tcp_positions.end()) continue;
    part.ends.push_back(
        {{inner_id(socket.pid), socket.fd, socket.inode(), {socket.near, socket.far}},
         position->second});
  }
  return part;
}

// For each node, its GroupInfo without the addresses, which it has.
Council::Texts places_in_group(const Council::Texts& texts,
                               const std::vector<std::string>& addresses) {
  const std::vector<DumpedPart> parts = transformed(texts, parse_as<DumpedPart>);
  Council::Texts places;
  for (std::vector<NodeLink>& links : pair_ends(parts, addresses)) {
    GroupInfo group{.rank = static_cast<std::uint32_t>(places.size()), .links = std::move(links)};
    if (group.rank == 0) group.parts = transformed(parts, &DumpedPart::snapshot_id);
    places.push_back(to_json_value(group).dump());
  }
  return places;
}

}  // namespace

std::uint64_t OtherNodes::share_number(std::uint64_t number) {
  const Council::Texts texts(council_.seat().addresses.size(), std::to_string(number));
  return leading_number(council_.scatter(Memo::Step::kNumber, texts)).value();
}

void OtherNodes::join(Survey& survey, SavePlan& plan) {
  root_ = survey.processes.at(0).pid;
  guard_.emplace(council_, Namespaces::of(root_));
  survey.has_other_nodes = true;
  plan.vote = [this](unsigned bits) { return council_.vote(bits); };
}

// Which connections lead to another node is not yet known. The rest are about to be idle anyway.
void OtherNodes::before_capture() {
  context_.monitor().begin_phase("meet", "peer");
  std::vector<TcpEnds> outer;
  for (const JobSocket& socket : find_sockets(read_descriptor_tables(process_tree(root_))).all) {
    if (socket.has_outer_peer()) outer.push_back({socket.near, socket.far});
  }
  guard_->hold(outer);
  held_ = {outer.begin(), outer.end()};
  council_.meet(Memo::Step::kFenced);
}

void OtherNodes::after_capture(Save& save) {
  context_.monitor().begin_phase("meet", "peer");
  const std::vector<std::string>& addresses = council_.seat().addresses;
  const DumpedPart part = dumped_part(root_, save.frozen(), save.manifest().id);
  GroupInfo& group = save.manifest().group = parse_as<GroupInfo>(council_.meet(
      Memo::Step::kDumped, to_json_value(part).dump(),
      [&](const Council::Texts& texts) { return places_in_group(texts, addresses); }));
  group.addresses = addresses;
  describe_address_book(address_books_for(Path(save.manifest().container.root).parent_path()),
                        save.frozen(), group);
  for (const NodeLink& link : group.links) {
    // The kernel may have delivered on it between two of CRIU's looks.
    if (!held_.contains(link.ends)) throw unsteady(link.ends, "was opened");
  }
  Blockers blockers = context_.blockers();
  check_no_far_ranks(save.frozen(), blockers, group.links);
  if (!blockers.empty()) throw Error(blockers.list()).as(Outcome::kUndone);
  std::size_t outer = 0;
  for (const JobSocket& socket : save.frozen().sockets.all) {
    if (!socket.has_outer_peer()) continue;
    ++outer;
    let_send(socket.pid, socket.fd);
  }
  if (outer == group.links.size()) {
    std::erase_if(context_.report.warnings,
                  [](const Blocker& warning) { return warning.id == ErrorId::kOuterConnections; });
  }
  guard_->open();
}

void OtherNodes::before_commit() {
  if (council_.is_leader()) council_.gather(Memo::Step::kStored);
}

void OtherNodes::after_commit() {
  if (!council_.is_leader()) council_.gather(Memo::Step::kStored);
  council_.scatter(Memo::Step::kStored);
}

void OtherNodes::give_up(const Error& cause) {
  council_.give_up(cause);
  guard_.reset();
}

}  // namespace ckpt
