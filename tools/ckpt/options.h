#pragma once

#include <CLI/CLI.hpp>

#include "tools/ckpt/command_line.h"

// Each add() declares an option that writes straight to `target`, and parses its text as the
// target's type. A name without dashes is that of a positional. The targets must outlive the parse.
namespace ckpt::cli {

using Help = const char*;

CLI::Option* add(CLI::App& app, const char* name, bool& target, Help help);
CLI::Option* add(CLI::App& app, const char* name, pid_t& target, Help help);
CLI::Option* add(CLI::App& app, const char* name, Signal& target, Help help);
CLI::Option* add(CLI::App& app, const char* name, std::vector<std::string>& target, Help help);
/// These two may be repeated.
CLI::Option* add(CLI::App& app, const char* name, std::vector<Path>& target, Help help);
CLI::Option* add(CLI::App& app, const char* name, std::vector<KeyValue>& target, Help help);

/// Takes a T into a T, or into a std::optional<T>.
template <typename T>
struct Target {
  Target(T& value) : set([&value](const T& given) { value = given; }) {}
  Target(std::optional<T>& value) : set([&value](const T& given) { value = given; }) {}
  std::function<void(const T&)> set;
};

CLI::Option* add(CLI::App& app, const char* name, const Target<Path>& target, Help help);
CLI::Option* add(CLI::App& app, const char* name, const Target<Location>& target, Help help);
CLI::Option* add(CLI::App& app, const char* name, const Target<PeerAddress>& target, Help help);
CLI::Option* add(CLI::App& app, const char* name, const Target<Duration>& target, Help help);
CLI::Option* add(CLI::App& app, const char* name, const Target<unsigned>& target, Help help);

/// Those that every command takes.
void add_common_options(CLI::App& app, Invocation& invocation);

}  // namespace ckpt::cli
