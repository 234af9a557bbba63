#pragma once

#include <exception>
#include <string>
#include <string_view>

/// Messages on standard error. Any thread may call these.
namespace ckpt::log {

enum class Level { kQuiet, kNormal, kVerbose };
void set_level(Level level);
bool is_verbose();
/// From now on each message starts with the time, as suits a log.
void show_times();

/// Printed even under --quiet.
void error(std::string_view message, std::string_view remedy);
/// A loss that did not stop the command.
void warning(std::string_view message, std::string_view remedy);

// The rest are left out while standard error is blocked, so that no job stays paused for them.

/// Something the user should know; a repeated message is printed once.
void note(std::string_view message);
/// As note, but printed each time.
void event(std::string_view message);
/// Printed under --verbose, with the time since the start.
void detail(std::string_view message);

/// Draws `line` over the previous one, below any messages; an empty line erases it.
void progress(std::string_view line);

/// For `work` that a command can do without. If it fails, `say` gets the reason.
void if_fails(void (*say)(std::string_view), const auto& work) {
  try {
    work();
  } catch (const std::exception& error) {
    say(error.what());
  }
}

}  // namespace ckpt::log

namespace ckpt {

/// `text` with control characters and bytes that are not UTF-8 spelled as \xNN.
std::string printable(std::string_view text);

}  // namespace ckpt
