#pragma once

#include <span>

#include "io/pack_io.h"
#include "tools/ckpt/command.h"
#include "tools/ckpt/hooks.h"

namespace ckpt {

/// One run of the program, as its command line asks for it.
struct Invocation {
  Command command{};
  Arguments arguments;
  Settings settings;
  Hooks hooks;
  Output output;
  bool verbose = false;
  std::optional<Path> trace;
  unsigned threads = 0;  ///< 0: as many as there are usable cores.
  IoMode io = IoMode::kAuto;
  Duration peer_timeout = std::chrono::seconds(60);
};

/// Nothing if it only printed the help or the version. Throws a kUsage error.
std::optional<Invocation> parse_command_line(std::span<char*> words);

}  // namespace ckpt
