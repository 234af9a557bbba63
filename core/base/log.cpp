#include "core/base/log.h"

#include <fmt/chrono.h>
#include <fmt/core.h>
#include <poll.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <mutex>
#include <set>
#include <utility>

#include "core/base/units.h"

namespace ckpt::log {
namespace {

const Clock::time_point kStart = Clock::now();
std::atomic<Level> current_level = Level::kNormal;
std::mutex output_mutex;
std::atomic<bool> shows_times = false;
bool progress_shown = false;
std::set<std::string, std::less<>> noted;
unsigned lines_left_out = 0;

// As when a terminal has had Ctrl-S, or the reader of a pipe has stopped.
bool is_blocked_for(Duration patience) {
  pollfd output{STDERR_FILENO, POLLOUT, 0};
  return ::poll(&output, 1, static_cast<int>(patience.count())) == 0;
}

// A closed or full standard error must not fail a command that holds a job.
void put(const std::string& text) {
  std::string output = progress_shown ? "\r\x1b[K" : "";
  if (shows_times && text.ends_with('\n')) {
    const std::uint64_t now = wall_time() / 1'000'000;
    output += fmt::format("{:%FT%T}.{:03}Z ", fmt::gmtime(static_cast<std::time_t>(now / 1000)),
                          now % 1000);
  }
  output += text;
  progress_shown = false;
  static_cast<void>(std::fputs(output.c_str(), stderr));
}

// For what may be said while a job is paused, which must not wait for a reader.
void put_unless_blocked(const std::string& text) {
  constexpr Duration kPatience = std::chrono::seconds(2);
  if (is_blocked_for(lines_left_out > 0 ? Duration(0) : kPatience)) {
    ++lines_left_out;
    return;
  }
  if (const unsigned count = std::exchange(lines_left_out, 0))
    put(fmt::format("ckpt: lines left out here, since nobody was reading: {}\n", count));
  put(text);
}

}  // namespace

void set_level(Level level) { current_level = level; }
void show_times() { shows_times = true; }
bool is_verbose() { return current_level == Level::kVerbose; }

void error(std::string_view message, std::string_view remedy) {
  const std::lock_guard lock(output_mutex);
  put(fmt::format("ckpt: error: {}\n      {}\n", printable(message), printable(remedy)));
}

void warning(std::string_view message, std::string_view remedy) {
  if (current_level == Level::kQuiet) return;
  const std::lock_guard lock(output_mutex);
  put(fmt::format("ckpt: warning: {}\n      {}\n", printable(message), printable(remedy)));
}

void note(std::string_view message) {
  if (current_level == Level::kQuiet) return;
  const std::lock_guard lock(output_mutex);
  if (noted.emplace(message).second)
    put_unless_blocked(fmt::format("ckpt: {}\n", printable(message)));
}

void event(std::string_view message) {
  if (current_level == Level::kQuiet) return;
  const std::lock_guard lock(output_mutex);
  put_unless_blocked(fmt::format("ckpt: {}\n", printable(message)));
}

void detail(std::string_view message) {
  if (!is_verbose()) return;
  const std::lock_guard lock(output_mutex);
  put_unless_blocked(
      fmt::format("ckpt: [{:7.3f}] {}\n", seconds_since(kStart), printable(message)));
}

void progress(std::string_view line) {
  const std::lock_guard lock(output_mutex);
  if (is_blocked_for(Duration(0))) return;
  put(std::string(line));
  progress_shown = !line.empty();
}

}  // namespace ckpt::log

namespace ckpt {
namespace {

// The length of the well-formed, non-control UTF-8 character that starts `text`, or 0.
std::size_t printable_character_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7f ? 1 : 0;
  const std::size_t length = lead >= 0xf0 ? 4 : lead >= 0xe0 ? 3 : 2;
  if (lead < 0xc2 || lead > 0xf4 || text.size() < length) return 0;
  char32_t code = lead & (0xffU >> (length + 1));
  for (std::size_t i = 1; i < length; ++i) {
    const auto next = static_cast<unsigned char>(text[i]);
    if ((next & 0xc0U) != 0x80) return 0;
    code = code << 6U | (next & 0x3fU);
  }
  const char32_t lowest = length == 2 ? 0xa0 : length == 3 ? 0x800 : 0x10000;
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  return code >= lowest && code <= 0x10ffff && !surrogate ? length : 0;
}

}  // namespace

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const std::size_t length = printable_character_length(text);
    if (length == 0) result += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[0]));
    result += text.substr(0, length);
    text.remove_prefix(length == 0 ? 1 : length);
  }
  return result;
}

}  // namespace ckpt
