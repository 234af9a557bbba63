#pragma once

#include <fmt/core.h>

#include <CLI/CLI.hpp>

#include "tools/ckpt/command_line.h"

// Each add() declares an option that writes straight to `target`, and parses its text as the
// target's type. A name without dashes is that of a positional. The targets must outlive the parse.
namespace ckpt::cli {

using Help = const char*;

/// How the text of an option becomes a T.
template <typename T>
struct Syntax {
  std::string type_name;  ///< For the help.
  std::string expected;   ///< For the refusal of any other text.
  std::function<std::optional<T>(const std::string&)> parse;

  T read(const char* option, std::string text) const {
    // As a script or a file with CRLF leaves them.
    text.erase(text.find_last_not_of("\r\n") + 1);
    if (const std::optional<T> value = parse(text)) return *value;
    throw CLI::ValidationError(option, fmt::format("\"{}\" is not {}", text, expected));
  }
};

/// The usual one for each type of target.
Syntax<pid_t> syntax_for(pid_t /*target*/);
Syntax<unsigned> syntax_for(unsigned /*target*/);
Syntax<std::int64_t> syntax_for(std::int64_t /*target*/);
Syntax<std::uint64_t> size_syntax();
Syntax<Signal> syntax_for(Signal /*target*/);
Syntax<Duration> syntax_for(Duration /*target*/);
Syntax<Path> syntax_for(const Path& /*target*/);
Syntax<Location> syntax_for(const Location& /*target*/);
Syntax<PeerAddress> syntax_for(const PeerAddress& /*target*/);
Syntax<std::vector<std::string>> syntax_for(const std::vector<std::string>& /*target*/);
template <typename T>
Syntax<T> syntax_for(const std::optional<T>& /*target*/) {
  return syntax_for(T());
}

template <typename T>
CLI::Option* add(CLI::App& app, const char* name, auto& target, Help help,
                 const Syntax<T>& syntax) {
  const auto take = [=, &target](const std::string& text) { target = syntax.read(name, text); };
  return app.add_option_function<std::string>(name, take, help)->type_name(syntax.type_name);
}

CLI::Option* add(CLI::App& app, const char* name, auto& target, Help help) {
  return add(app, name, target, help, syntax_for(target));
}

CLI::Option* add(CLI::App& app, const char* name, bool& target, Help help);
/// These two may be repeated.
CLI::Option* add(CLI::App& app, const char* name, std::vector<Path>& target, Help help);
CLI::Option* add(CLI::App& app, const char* name, std::vector<KeyValue>& target, Help help);

/// Those that every command takes.
void add_common_options(CLI::App& app, Invocation& invocation);

}  // namespace ckpt::cli
