#pragma once

#include <map>
#include <string>
#include <vector>

namespace ckpt {

/// A job that is about to start.
struct Launch {
  enum class Nodes { kOne, kSeveral, kUnknown };

  std::vector<std::string> command;
  std::map<std::string, std::string> variables;
  bool is_part_of_group = false;  ///< ckpt saves it together with its other nodes.

  /// What the command and the variables show. Only a launcher that says how many nodes it uses can
  /// give kOne, since any other program may find its peers by means of its own.
  Nodes nodes() const;
};

}  // namespace ckpt
