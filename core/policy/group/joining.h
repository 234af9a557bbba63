#pragma once

#include <variant>

#include "core/policy/group/group.h"

namespace ckpt::group {

/// The leader, and what it has said so far.
struct Joined {
  Contact leader;
  std::vector<Message> messages;
};

/// Checks this host, and then looks in the series for the leader until that takes this node, or
/// until `deadline`. The ending says why there is nothing to join.
std::variant<Joined, supervisor::Ending> join(const Node& node, Clock::time_point deadline);

}  // namespace ckpt::group
