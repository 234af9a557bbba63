#pragma once

#include <span>

#include "core/policy/supervisor/supervisor.h"
#include "tools/ckpt/output.h"

namespace ckpt {

/// One run of the program, as its command line asks for it.
struct Invocation {
  service::Request request;
  Output output;
  bool is_verbose = false;
  std::optional<supervisor::Plan> series;  ///< Repeat the request, which is a save.

  void set_log_level() const;
};

/// Nothing if it only printed the help or the version. Throws a kUsage error. If `save` is given,
/// that is the only command, and has no --pid and no --to.
std::optional<Invocation> parse_command_line(std::span<char*> words,
                                             const std::optional<service::SaveJob>& save = {});

}  // namespace ckpt
