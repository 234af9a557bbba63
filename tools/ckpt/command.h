#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/job/restore.h"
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
  std::optional<Path> network;
  std::vector<std::string> gpus;
  bool clone = false;
  bool stop = false;
  bool force = false;
  bool wait = false;
  bool keep_buffer = false;
};

struct Parameter {
  enum class Need { kOptional, kRequired };

  const char* name;  ///< "--flag", or a positional's name.
  std::variant<bool Arguments::*, std::optional<pid_t> Arguments::*,
               std::optional<Path> Arguments::*, std::vector<std::string> Arguments::*>
      target;
  const char* help;
  Need need = Need::kOptional;
};

inline std::vector<Parameter> operator+(std::vector<Parameter> first,
                                        const std::vector<Parameter>& more) {
  first.insert(first.end(), more.begin(), more.end());
  return first;
}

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

/// `ckpt run`, which takes no options: `words` are what follows it. Returns only after its help.
void run_job(std::span<char*> words);

/// The options that say where and how a job is to come back.
std::vector<Parameter> placement_parameters();
std::vector<Parameter> restore_parameters();
RestoreRequest restore_request(const Arguments& arguments);

}  // namespace ckpt
