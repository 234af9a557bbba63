#pragma once

#include "core/policy/group/contact.h"
#include "core/policy/supervisor/supervisor.h"

// A job on several nodes has one supervisor on each. That of node 0, the leader, decides as it
// would for a job of its own, and the others follow its orders. See docs/nodes.md.
namespace ckpt::group {

struct Membership {
  Application application;
  std::uint16_t port = 0;     ///< Where the leader listens. 0 is any.
  Duration join_patience{0};  ///< For all nodes to come.
  Duration step_patience{0};  ///< See Seat.
};

/// What one node's supervisor works with. The crew and the ward are for its own part of the job.
struct Node {
  const supervisor::Plan& plan;
  const Membership& membership;
  Network& network;
  supervisor::Crew& crew;
  supervisor::Bell& bell;
  supervisor::Ward& ward;
};

/// As supervisor::supervise. All nodes end in the same way, and a node that has been silent for the
/// plan's lease term is lost. The ending's error then has kNodeLost.
supervisor::Ending lead(const Node& node);
supervisor::Ending follow(const Node& node);
/// One of those, by the node's rank.
inline supervisor::Ending take_part(const Node& node) {
  return node.membership.application.rank == 0 ? lead(node) : follow(node);
}

}  // namespace ckpt::group
