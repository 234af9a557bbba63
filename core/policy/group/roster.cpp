#include "core/policy/group/roster.h"

#include <fmt/core.h>

#include "core/base/log.h"
#include "core/job/group/council.h"
#include "core/os/ip_address.h"

namespace ckpt::group {
namespace {

constexpr Duration kFarewellPatience = std::chrono::seconds(2);

bool is_gone(const std::pair<const unsigned, Contact>& member) {
  return member.second.loss().has_value();
}

}  // namespace

Roster::Roster(const Node& node)
    : node_(node),
      door_(node.network.open(node.membership.application.address, node.membership.port)),
      addresses_(node.membership.application.nodes) {
  addresses_[0] = node.membership.application.address;
}

std::vector<unsigned> Roster::missing() const {
  std::vector<unsigned> ranks;
  for (unsigned rank = 1; rank < addresses_.size(); ++rank) {
    if (!members_.contains(rank)) ranks.push_back(rank);
  }
  return ranks;
}

void Roster::close() {
  door_.reset();
  applicants_.clear();
}

std::vector<int> Roster::descriptors() const {
  std::vector<int> all;
  if (door_) all.push_back(door_->descriptor());
  for (const Contact& contact : applicants_) all.push_back(contact.descriptor());
  for (const auto& [rank, contact] : members_) all.push_back(contact.descriptor());
  return all;
}

std::optional<Blocker> Roster::objection_to(const Application& application) const {
  const Application& ours = node_.membership.application;
  if (application.version != ours.version) {
    return Blocker{0,
                   fmt::format("node 0 has ckpt {}, and node {} has {}", ours.version,
                               application.rank, printable(application.version)),
                   "Install the same release on all nodes.", ErrorId::kPeerMismatch};
  }
  if (application.start != ours.start) {
    return Blocker{
        0, fmt::format("node 0 is of another start of the job than node {}", application.rank),
        "End the one that is left from an earlier start.", ErrorId::kInUse};
  }
  if (application.nodes != ours.nodes || application.rank >= ours.nodes) {
    return Blocker{0,
                   fmt::format("node 0 has --nodes {}, and node {} has --nodes {}", ours.nodes,
                               application.rank, application.nodes),
                   "Give all the same.", ErrorId::kSeveralNodes};
  }
  if (ip_bytes(application.address).size() != ip_bytes(ours.address).size()) {
    return Blocker{0,
                   fmt::format("the addresses of node 0 and node {} are of different IP versions",
                               application.rank),
                   "Give each a --node-address.", ErrorId::kNetworkUnusable};
  }
  if (application.rank == 0 || members_.contains(application.rank)) {
    return Blocker{0,
                   fmt::format("the job already has {}", node_name(application.rank, addresses_)),
                   "Give each node a --node-rank of its own.", ErrorId::kInUse};
  }
  return std::nullopt;
}

void Roster::hear_applicants() {
  if (std::unique_ptr<Line> line = door_->admit())
    applicants_.emplace_back(std::move(line), node_.plan.lease_term);
  for (Contact& contact : std::exchange(applicants_, {})) {
    const std::vector<Message> messages = contact.take();
    const std::optional<Application> application =
        messages.empty() ? std::nullopt : messages[0].application;
    if (!application) {
      if (!contact.loss()) applicants_.push_back(std::move(contact));
    } else if (const std::optional<Blocker> objection = objection_to(*application)) {
      log::detail(objection->message);
      contact.send({.refusal = objection});
    } else {
      addresses_[application->rank] = application->address;
      contact.send({});
      members_.emplace(application->rank, std::move(contact));
      log::detail(node_name(application->rank, addresses_) + " has joined");
    }
  }
}

std::vector<Roster::Heard> Roster::listen() {
  std::vector<Heard> heard;
  for (auto& [rank, contact] : members_) {
    for (Message& message : contact.take()) {
      if (message.end) ended_.insert(rank);
      heard.push_back({rank, std::move(message)});
    }
    if (!door_ && contact.loss() && !ended_.contains(rank)) note_loss(rank, *contact.loss());
  }
  if (!door_) return heard;
  std::erase_if(members_, is_gone);
  hear_applicants();
  return heard;
}

void Roster::note_loss(unsigned rank, const std::string& cause) {
  if (loss_) return;
  loss_ = node_lost(node_name(rank, addresses_), cause);
  log::event(loss_->what());
}

void Roster::send(unsigned rank, const Message& message) { members_.at(rank).send(message); }

void Roster::send_to_all(const Message& message) {
  for (auto& [rank, contact] : members_) contact.send(message);
}

bool Roster::have_all_ended() const {
  return std::ranges::all_of(members_, [&](const auto& member) {
    return member.second.loss() || ended_.contains(member.first);
  });
}

// Closing a connection could take the farewell from a node that has yet to read it.
void Roster::say_farewell(const Farewell& farewell) {
  close();
  send_to_all({.farewell = farewell});
  for (const Clock::time_point end = Clock::now() + kFarewellPatience;
       !members_.empty() && Clock::now() < end;) {
    node_.bell.wait(kLookInterval, descriptors());
    for (auto& [rank, contact] : members_) contact.take();
    std::erase_if(members_, is_gone);
  }
}

}  // namespace ckpt::group
