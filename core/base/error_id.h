#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace ckpt {

/// The cause of an error, a blocker or a warning, for programs to go by.
enum class ErrorId : std::uint8_t {
#define CKPT_ERROR_ID(enumerator, name) enumerator,
#include "core/base/error_ids.inc"
#undef CKPT_ERROR_ID
};

/// In the order of the enum, as the JSON and --allow spell them.
constexpr auto names(ErrorId /*id*/) {
  return std::array{
#define CKPT_ERROR_ID(enumerator, name) name,
#include "core/base/error_ids.inc"
#undef CKPT_ERROR_ID
  };
}

const char* to_string(ErrorId id);
std::optional<ErrorId> parse_error_id(std::string_view name);

}  // namespace ckpt
