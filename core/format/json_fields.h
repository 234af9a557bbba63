#pragma once

#include <array>
#include <limits>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/base/error.h"
#include "core/base/file.h"
#include "core/base/log.h"
#include "core/base/units.h"
#include "core/format/manifest.h"

// Maps structs to JSON and back from one list of fields. To take part, a type has a function
// `fields(value, visit)` that calls `visit("name", value.member)` for each member, and an enum
// has `names(value)`, its values' names in order.
namespace ckpt {

using Json = nlohmann::ordered_json;

/// Marks a member that keeps its default where the JSON lacks it, as any that is added must.
template <typename T>
struct Optional {
  explicit Optional(T& wrapped) : member(wrapped) {}
  T& member;
};

template <typename T>
inline constexpr bool kIsOptional = false;
template <typename T>
inline constexpr bool kIsOptional<Optional<T>> = true;

template <typename Visit>
void fields(GpuUse& use, Visit visit) {
  visit("uuid", use.uuid);
  visit("bytes", use.bytes);
}

template <typename Visit>
void fields(KeyValue& pair, Visit visit) {
  visit("key", pair.key);
  visit("value", pair.value);
}

template <typename Visit>
void fields(Listener& listener, Visit visit) {
  visit("address", listener.address);
  visit("port", listener.port);
  visit("type", listener.type);
}

template <typename Visit>
void fields(TcpEnds& ends, Visit visit) {
  visit("near", ends.near);
  visit("far", ends.far);
}

template <typename Visit>
void fields(NodeLink& link, Visit visit) {
  visit("pid", link.pid);
  visit("fd", link.fd);
  visit("inode", link.inode);
  visit("ends", link.ends);
  visit("rank", link.rank);
}

template <typename Visit>
void fields(GroupInfo& group, Visit visit) {
  visit("rank", group.rank);
  visit("addresses", group.addresses);
  visit("parts", group.parts);
  visit("links", group.links);
  visit("address_book", group.address_book);
  visit("former_addresses", group.former_addresses);
}

template <typename Visit>
void fields(Blocker& blocker, Visit visit) {
  visit("message", blocker.message);
  visit("remedy", blocker.remedy);
  visit("id", blocker.id);
  visit("pid", Optional(blocker.pid));
}

template <typename First, typename Second, typename Visit>
void fields(std::pair<First, Second>& pair, Visit visit) {
  visit("first", pair.first);
  visit("second", pair.second);
}

inline auto names(SnapshotKind /*kind*/) { return std::array{"job", "gpu-state"}; }

template <typename Visit>
void fields(Summary& summary, Visit visit) {
  visit("id", summary.id);
  visit("kind", summary.kind);
  visit("created", summary.created);
  visit("frozen", summary.frozen);
  visit("labels", summary.labels);
  visit("raw_bytes", summary.raw_bytes);
  visit("stored_bytes", summary.stored_bytes);
  visit("sealed", Optional(summary.sealed));
}

/// Bounds what would make the JSON library recurse deeply, take quadratic time or fill the memory.
inline bool has_modest_shape(std::string_view text) {
  constexpr std::size_t kNestingMax = 8;
  constexpr std::size_t kObjectKeysMax = 64;
  constexpr std::size_t kValuesMax = std::size_t{1} << 21U;
  std::size_t values = 0;
  std::array<std::size_t, kNestingMax + 1> keys{};
  std::size_t depth = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (in_string && c == '\\') ++i;
    if (c == '"') in_string = !in_string;
    if (in_string) continue;
    if ((c == ',' || c == '{' || c == '[') && ++values > kValuesMax) return false;
    if (c == '{' || c == '[') {
      if (++depth > kNestingMax) return false;
      keys[depth] = 0;
    }
    if ((c == '}' || c == ']') && depth > 0) --depth;
    if (c == ':' && ++keys[depth] > kObjectKeysMax) return false;
  }
  return true;
}

/// Any bytes as valid JSON text, reversibly: backslashes and unprintable bytes become \xNN.
inline std::string escape_bytes(std::string text) {
  for (std::size_t at = text.find('\\'); at != std::string::npos; at = text.find('\\', at + 1)) {
    text.insert(at + 1, "x5c");
  }
  return printable(text);
}

inline std::string unescape_bytes(std::string_view text) {
  std::string bytes;
  while (!text.empty()) {
    const bool escape = text.size() >= 4 && text.starts_with("\\x");
    bytes +=
        escape ? static_cast<char>(leading_number(text.substr(2, 2), 16).value_or('?')) : text[0];
    text.remove_prefix(escape ? 4 : 1);
  }
  return bytes;
}

template <typename T>
inline constexpr bool kIsVector = false;
template <typename T>
inline constexpr bool kIsVector<std::vector<T>> = true;

template <typename T>
inline constexpr bool kMayBeNull = false;
template <typename T>
inline constexpr bool kMayBeNull<std::optional<T>> = true;

template <typename T>
Json to_json_value(const T& value) {
  if constexpr (kIsOptional<T>) {
    return to_json_value(value.member);
  } else if constexpr (kMayBeNull<T>) {
    return value ? to_json_value(*value) : Json();
  } else if constexpr (std::is_same_v<T, Duration>) {
    return value.count();
  } else if constexpr (std::is_arithmetic_v<T>) {
    return value;
  } else if constexpr (std::is_enum_v<T>) {
    return names(value).at(static_cast<std::size_t>(value));
  } else if constexpr (std::is_same_v<T, Hash>) {
    return to_hex(value);
  } else if constexpr (std::is_convertible_v<T, std::string>) {
    return escape_bytes(value);
  } else if constexpr (kIsVector<T>) {
    Json array = Json::array();
    for (const auto& element : value) array.push_back(to_json_value(element));
    return array;
  } else {
    Json object = Json::object();
    // The field lists serve both directions, so they take a mutable value.
    fields(const_cast<T&>(value),
           [&](const char* name, const auto& member) { object[name] = to_json_value(member); });
    return object;
  }
}

/// Throws a std::exception if a field is missing, of another type or out of range.
template <typename T>
void from_json_value(const Json& json, T& value) {
  if constexpr (kMayBeNull<T>) {
    if (!json.is_null()) from_json_value(json, value.emplace());
  } else if constexpr (std::is_same_v<T, bool> || std::is_floating_point_v<T>) {
    value = json.get<T>();
  } else if constexpr (std::is_same_v<T, Duration>) {
    std::uint32_t milliseconds = 0;
    from_json_value(json, milliseconds);
    value = Duration(milliseconds);
  } else if constexpr (std::is_integral_v<T>) {
    if (!json.is_number_unsigned() ||
        json.get<std::uint64_t>() > static_cast<std::uint64_t>(std::numeric_limits<T>::max())) {
      throw std::range_error("a number is out of range");
    }
    value = json.get<T>();
  } else if constexpr (std::is_enum_v<T>) {
    const auto known = names(value);
    const auto found = std::find(known.begin(), known.end(), json.get<std::string>());
    if (found == known.end()) throw std::range_error("unknown kind " + json.get<std::string>());
    value = static_cast<T>(found - known.begin());
  } else if constexpr (std::is_same_v<T, Hash>) {
    value = parse_hash(json.get<std::string>()).value();
  } else if constexpr (std::is_convertible_v<T, std::string>) {
    value = unescape_bytes(json.get<std::string>());
  } else if constexpr (kIsVector<T>) {
    for (const Json& element : json.get_ref<const Json::array_t&>()) {
      from_json_value(element, value.emplace_back());
    }
  } else {
    fields(value, [&]<typename Member>(const char* name, Member&& member) {
      if constexpr (!kIsOptional<Member>) {
        from_json_value(json.at(name), member);
      } else if (json.contains(name)) {
        from_json_value(json.at(name), member.member);
      }
    });
  }
}

/// The same from text.
template <typename T>
T parse_as(std::string_view text) {
  T value;
  from_json_value(Json::parse(text), value);
  return value;
}

/// Nothing where parse_as throws.
template <typename T>
std::optional<T> try_parse_as(std::string_view text) {
  try {
    return parse_as<T>(text);
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

}  // namespace ckpt
