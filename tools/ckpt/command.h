#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/job/restore.h"
#include "core/store/location.h"
#include "tools/ckpt/result.h"

namespace ckpt {

/// A command's own options. Each command names the ones it takes.
struct Arguments {
  std::optional<pid_t> pid;
  std::optional<Location> to;
  std::optional<Location> from;
  std::optional<Path> path;  ///< Where nothing but a path on this host will do.
  std::optional<Path> parent;
  std::optional<PeerAddress> listen;
  std::optional<Path> pid_file;
  std::optional<Path> standard_output;
  std::optional<Path> standard_error;
  std::optional<Path> network;
  std::optional<Path> arrival;
  std::vector<std::string> gpus;
  bool clone = false;
  bool stop = false;
  bool force = false;
  bool wait = false;
  bool keep_buffer = false;
  bool precopy = false;
  bool allow_restore = false;
  Credentials credentials;

  /// Then standard output is no place for results.
  bool writes_to_pipe() const { return to && to->kind == Location::Kind::kPipe; }
};

struct Parameter {
  enum class Need { kOptional, kRequired, kInternal };

  const char* name;  ///< "--flag", or a positional's name.
  std::variant<bool Arguments::*, std::optional<pid_t> Arguments::*,
               std::optional<Path> Arguments::*, std::vector<std::string> Arguments::*,
               std::optional<Location> Arguments::*, std::optional<PeerAddress> Arguments::*>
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
  /// Whether a command may have something to undo, and so runs in a detached worker.
  enum class Kind { kLooks, kTouches };

  const char* name;
  const char* help;
  const char* example;
  Kind kind;
  std::vector<Parameter> parameters;
  /// Throws on failure.
  std::function<void(const Context& context, const Arguments& arguments, Result& result)> run;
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
Command copy_command();
Command migrate_command();
Command serve_command();
Command keygen_command();

/// `ckpt run`, which takes no options: `words` are what follows it. Returns only after its help.
void run_job(std::span<char*> words);

/// The options that say where and how a job is to come back.
std::vector<Parameter> restore_parameters();
Arrival arrival_of(const Context& context, const Arguments& arguments);

}  // namespace ckpt
