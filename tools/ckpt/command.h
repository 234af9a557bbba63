#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/job/context.h"
#include "tools/ckpt/result.h"

namespace ckpt {

/// The options that only some commands have. Each command names the ones it takes.
struct Arguments {
  std::optional<pid_t> pid;
  std::optional<Path> to;
  std::optional<Path> from;
  std::optional<Path> snapshot;
  std::optional<Path> pid_file;
  std::optional<Path> standard_output;
  std::optional<Path> standard_error;
  bool stop = false;
  bool force = false;
  bool wait = false;
  bool keep_buffer = false;
};

struct Parameter {
  enum class Need { kOptional, kRequired };

  const char* name;  ///< "--flag", or a positional's name.
  std::variant<bool Arguments::*, std::optional<pid_t> Arguments::*,
               std::optional<Path> Arguments::*>
      target;
  const char* help;
  Need need = Need::kOptional;
};

struct Command {
  /// Whether a command may touch a job, and so runs in a detached worker.
  enum class Kind { kLooks, kTouches };

  const char* name;
  const char* help;
  const char* example;
  Kind kind;
  std::vector<Parameter> parameters;
  /// Throws on failure.
  void (*run)(const Context& context, const Arguments& arguments, Result& result);
  /// If set, runs first, before this process has started any thread or worker.
  void (*prepare)(const Arguments& arguments) = nullptr;
};

Command save_command();
Command restore_command();
Command suspend_command();
Command resume_command();
Command recover_command();
Command status_command();
Command check_command();
Command inspect_command();
Command verify_command();

}  // namespace ckpt
