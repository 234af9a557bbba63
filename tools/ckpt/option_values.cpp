#include "tools/ckpt/option_values.h"

#include <fmt/core.h>

#include <algorithm>
#include <csignal>
#include <cstring>

#include "core/base/log.h"
#include "core/process/identity.h"

namespace ckpt {
namespace {

constexpr std::size_t kKeyBytesMax = 63;

std::size_t bytes_in(const std::vector<KeyValue>& pairs) {
  std::size_t total = 0;
  for (const KeyValue& pair : pairs) total += pair.key.size() + pair.value.size() + 2;
  return total;
}

void require(bool condition, const std::string& problem, const char* remedy) {
  if (!condition) throw Error(Outcome::kUsage, problem, remedy);
}

}  // namespace

std::optional<KeyValue> parse_key_value(const std::string& text) {
  const std::size_t equals = text.find('=');
  if (equals == std::string::npos) return std::nullopt;
  KeyValue pair{std::string(trimmed(text.substr(0, equals))), text.substr(equals + 1)};
  const bool is_plain = std::ranges::all_of(pair.key, [](char c) {
    return std::isalnum(static_cast<unsigned char>(c)) != 0 ||
           std::string_view("_./-").find(c) != std::string_view::npos;
  });
  if (!is_plain || pair.key.empty() || pair.key.size() > kKeyBytesMax ||
      printable(pair.value) != pair.value)
    return std::nullopt;
  return pair;
}

std::optional<Signal> parse_signal(const std::string& text) {
  std::string name(trimmed(text));
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::toupper(c); });
  if (name.starts_with("SIG")) name.erase(0, 3);
  if (name == "RTMIN") name += "+0";
  for (int number = 1; number <= SIGRTMAX; ++number) {
    const char* known = ::sigabbrev_np(number);
    const bool is_named = name == std::to_string(number) ||
                          (number >= SIGRTMIN ? name == fmt::format("RTMIN+{}", number - SIGRTMIN)
                                              : known != nullptr && name == known);
    if (is_named && is_notice(number)) return Signal{number};
  }
  return std::nullopt;
}

void check_option_values(const Arguments& arguments) {
  require(arguments.labels.size() <= kLabelsMax && bytes_in(arguments.labels) <= kLabelBytesMax,
          fmt::format("a snapshot can have {} labels, of {} together", kLabelsMax,
                      format_size(kLabelBytesMax)),
          "Give fewer or shorter ones.");
  require(bytes_in(arguments.values) <= kValueBytesMax,
          "the values of --set exceed " + format_size(kValueBytesMax),
          "Pass the path of a file instead.");
  for (const KeyValue& pair : arguments.values) {
    require(!pair.key.starts_with(kOwnKeyPrefix),
            fmt::format("keys like {} are ckpt's own", pair.key), "Choose another.");
  }
  if (!arguments.every) return;
  require(arguments.every > Duration(0), "--every needs a duration above 0",
          "Give one such as 10m.");
  require(arguments.keep != 0U, "a series must keep at least one snapshot",
          "Give --keep 1 or more.");
  require(!arguments.writes_to_pipe() &&
              (arguments.to->kind == Location::Kind::kDirectory || !arguments.to->name.empty()),
          "a series needs a directory, or a name on a server or in a bucket",
          "Give --to DIR, tcp://HOST:PORT/NAME or s3://BUCKET/NAME.");
}

}  // namespace ckpt
