#include "core/store/peer.h"

#include "core/base/log.h"

namespace ckpt {

bool is_snapshot_name(std::string_view name) {
  return !name.empty() && name.size() <= 255 && name[0] != '.' &&
         name.find('/') == std::string_view::npos && printable(name) == name;
}

bool is_migration_snapshot(const std::string& name) {
  const std::string id = name.substr(std::min(name.size(), arriving_snapshot("").size()), 16);
  return is_id(id) && (name == arriving_snapshot(id) || name == precopy_snapshot(id));
}

bool is_id(std::string_view id) {
  return id.size() == 16 && id.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

std::optional<PeerAddress> parse_host_and_port(std::string_view text) {
  text = trimmed(text);
  const std::size_t colon = text.rfind(':');
  if (colon == std::string_view::npos) return std::nullopt;
  std::string_view host = text.substr(0, colon);
  const std::string_view digits = text.substr(colon + 1);
  const std::uint64_t port = leading_number(digits).value_or(~0ULL);
  if (host.starts_with('[') && host.ends_with(']')) {
    host = host.substr(1, host.size() - 2);
  } else if (host.find(':') != std::string_view::npos) {
    return std::nullopt;
  }
  if (digits.find_first_not_of("0123456789") != std::string_view::npos || port > 65535)
    return std::nullopt;
  return PeerAddress{std::string(host), static_cast<std::uint16_t>(port)};
}

}  // namespace ckpt
