#pragma once

#include "tools/ckpt/node_options.h"
#include "tools/ckpt/supervise.h"

namespace ckpt {

/// The options that `save --every` and `run --to` have in common.
struct SeriesOptions {
  void declare(CLI::App& app, cli::Help every_help);
  /// Throws a kUsage error.
  supervisor::Plan plan() const;

  std::optional<Duration> every;
  std::optional<unsigned> keep;
  std::optional<Duration> lease;
};

/// `run --to`, and the options that need it.
class SupervisionOptions {
 public:
  /// Declares them. This object must outlive the parse.
  explicit SupervisionOptions(CLI::App& app);
  SupervisionOptions(const SupervisionOptions&) = delete;
  SupervisionOptions& operator=(const SupervisionOptions&) = delete;

  /// After the parse. Nothing without --to.
  std::optional<Supervision> finish() const;
  const service::Settings& settings() const { return common_.request.settings; }

 private:
  std::optional<Location> to_;
  service::SaveJob save_;
  SeriesOptions series_;
  NodeOptions nodes_;
  Invocation common_;
  Signal notice_{SIGTERM};
  bool is_fresh_ = false;
};

}  // namespace ckpt
