#pragma once

#include "core/policy/group/group.h"
#include "tools/ckpt/options.h"

namespace ckpt {

/// The options that make `run --to` one node of a job on several.
class NodeOptions {
 public:
  /// This object must outlive the parse.
  void declare(CLI::App& app);
  /// After the parse, with the defaults from Slurm and from this host. Nothing for a job on one
  /// node. Throws a kUsage error.
  std::optional<group::Membership> membership(Duration step_patience) const;

 private:
  std::optional<unsigned> nodes_;
  std::optional<unsigned> rank_;
  std::optional<std::string> address_;
  unsigned port_ = 0;
  Duration join_patience_ = std::chrono::minutes(10);
};

}  // namespace ckpt
