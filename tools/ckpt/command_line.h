#pragma once

#include <span>

#include "tools/ckpt/command.h"
#include "tools/ckpt/hooks.h"

namespace ckpt {

/// One run of the program, as its command line asks for it.
struct Invocation {
  Command command{};
  Arguments arguments;
  Hooks hooks;
  Output output;
  bool verbose = false;
  std::optional<Path> trace;
};

/// Nothing if it only printed the help or the version. Throws a kUsage error.
std::optional<Invocation> parse_command_line(std::span<char*> words);

}  // namespace ckpt
