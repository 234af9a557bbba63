#include "tools/ckpt/option_values.h"

#include <fmt/core.h>

#include <algorithm>
#include <csignal>
#include <cstring>

#include "core/base/log.h"
#include "core/resources/identity/identity.h"

namespace ckpt {
namespace {

constexpr std::size_t kKeyBytesMax = 63;

}  // namespace

std::optional<KeyValue> parse_key_value(const std::string& text) {
  const std::size_t equals = text.find('=');
  if (equals == std::string::npos) return std::nullopt;
  KeyValue pair{std::string(trimmed(text.substr(0, equals))), text.substr(equals + 1)};
  if (!is_made_of(pair.key, "_./-") || pair.key.empty() || pair.key.size() > kKeyBytesMax ||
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

}  // namespace ckpt
