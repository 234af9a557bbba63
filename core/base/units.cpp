#include "core/base/units.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <vector>

namespace ckpt {
namespace {

struct Quantity {
  double number = 0;
  std::string unit;  // lower case
};

// Splits "1h 30m" into its quantities; none if `text` has any other shape.
std::vector<Quantity> read_quantities(std::string_view text) {
  const char* next = text.data();
  const char* const end = next + text.size();
  const auto skip_blanks = [&] {
    while (next != end && std::isspace(static_cast<unsigned char>(*next)) != 0) ++next;
  };
  std::vector<Quantity> quantities;
  for (skip_blanks(); next != end; skip_blanks()) {
    Quantity quantity;
    const auto parsed = std::from_chars(next, end, quantity.number, std::chars_format::fixed);
    if (parsed.ec != std::errc() || !std::isfinite(quantity.number) || quantity.number < 0) {
      return {};
    }
    next = parsed.ptr;
    skip_blanks();
    for (; next != end && std::isalpha(static_cast<unsigned char>(*next)) != 0; ++next) {
      quantity.unit += static_cast<char>(std::tolower(static_cast<unsigned char>(*next)));
    }
    quantities.push_back(quantity);
  }
  return quantities;
}

bool is_any(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::find(words.begin(), words.end(), word) != words.end();
}

std::optional<double> bytes_per(std::string_view unit) {
  if (is_any(unit, {"", "b", "byte", "bytes"})) return 1;
  const std::size_t prefix = std::string_view("kmgt").find(unit[0]);
  if (prefix == std::string_view::npos) return std::nullopt;
  if (unit.substr(1) == "b") return std::pow(1000.0, prefix + 1);
  if (is_any(unit.substr(1), {"", "i", "ib"})) return std::pow(1024.0, prefix + 1);
  return std::nullopt;
}

std::optional<double> milliseconds_per(std::string_view unit) {
  if (is_any(unit, {"ms", "msec", "millisecond", "milliseconds"})) return 1;
  if (is_any(unit, {"s", "sec", "secs", "second", "seconds"})) return 1e3;
  if (is_any(unit, {"m", "min", "mins", "minute", "minutes"})) return 60e3;
  if (is_any(unit, {"h", "hr", "hrs", "hour", "hours"})) return 3600e3;
  if (is_any(unit, {"d", "day", "days"})) return 24 * 3600e3;
  return std::nullopt;
}

}  // namespace

std::optional<std::uint64_t> parse_size(std::string_view text) {
  const std::vector<Quantity> quantities = read_quantities(text);
  if (quantities.size() != 1) return std::nullopt;
  const std::optional<double> scale = bytes_per(quantities[0].unit);
  if (!scale || quantities[0].number * *scale > 0x1p62) return std::nullopt;
  return static_cast<std::uint64_t>(quantities[0].number * *scale);
}

std::optional<Duration> parse_duration(std::string_view text, Duration longest) {
  std::vector<Quantity> quantities = read_quantities(text);
  if (quantities.empty()) return std::nullopt;
  if (quantities.size() == 1 && quantities[0].unit.empty()) quantities[0].unit += 's';
  double total = 0;
  for (const Quantity& quantity : quantities) {
    const std::optional<double> scale = milliseconds_per(quantity.unit);
    if (!scale) return std::nullopt;
    total += quantity.number * *scale;
  }
  if (total > static_cast<double>(longest.count())) return std::nullopt;
  return Duration(std::llround(total));
}

std::string format_size(std::uint64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  double value = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return fmt::format("{:.{}f} {}", value, value < 10 ? 2 : 1, kUnits[unit]);
}

}  // namespace ckpt
