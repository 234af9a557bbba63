#include "core/base/error_id.h"

#include <algorithm>

namespace ckpt {
namespace {

constexpr auto kNames = names(ErrorId());

}  // namespace

const char* to_string(ErrorId id) { return kNames.at(static_cast<std::size_t>(id)); }

std::optional<ErrorId> parse_error_id(std::string_view name) {
  const auto found = std::find(kNames.begin(), kNames.end(), name);
  if (found == kNames.end()) return std::nullopt;
  return static_cast<ErrorId>(found - kNames.begin());
}

}  // namespace ckpt
