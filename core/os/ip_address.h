#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/os/socket_address.h"

// IP addresses as text, in which an IPv4 one is never spelt as IPv6.
namespace ckpt {

/// `address` is an in_addr or an in6_addr, as `family` says.
std::string ip_text(int family, const void* address);
/// Its 4 or 16 bytes in network order, or none if `text` is no IP address.
std::string ip_bytes(const std::string& text);
inline bool is_ipv6(const std::string& text) { return text.find(':') != std::string::npos; }
/// The size of its `v6` does for either family.
SocketAddress socket_address_of(const std::string& text, std::uint16_t port);

/// Whether the calling thread's network does not have this address.
bool is_foreign_address(const std::string& text);
/// The one that this host sends from on its default route, if it has such a route.
std::optional<std::string> address_on_default_route();

}  // namespace ckpt
