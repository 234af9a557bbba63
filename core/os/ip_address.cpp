#include "core/os/ip_address.h"

#include <arpa/inet.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "core/base/file.h"

namespace ckpt {

SocketAddress socket_address_of(const std::string& text, std::uint16_t port) {
  SocketAddress place{.v6 = {AF_INET6, htons(port)}};
  if (!is_ipv6(text)) place.v4 = {AF_INET, htons(port)};
  void* address = is_ipv6(text) ? static_cast<void*>(&place.v6.sin6_addr) : &place.v4.sin_addr;
  ::inet_pton(place.any.sa_family, text.c_str(), address);
  return place;
}

std::string ip_text(int family, const void* address) {
  std::array<char, INET6_ADDRSTRLEN> buffer{};
  std::string text = ::inet_ntop(family, address, buffer.data(), buffer.size());
  if (text.starts_with("::ffff:") && text.find('.') != std::string::npos)
    text.erase(0, std::strlen("::ffff:"));
  return text;
}

std::string ip_bytes(const std::string& text) {
  std::string bytes(is_ipv6(text) ? sizeof(in6_addr) : sizeof(in_addr), '\0');
  const int family = is_ipv6(text) ? AF_INET6 : AF_INET;
  return ::inet_pton(family, text.c_str(), bytes.data()) == 1 ? bytes : "";
}

bool is_foreign_address(const std::string& text) {
  const SocketAddress place = socket_address_of(text, 0);
  const UniqueFd probe(::socket(place.any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  return ::bind(probe.get(), &place.any, sizeof place.v6) != 0 && errno == EADDRNOTAVAIL;
}

std::optional<std::string> address_on_default_route() {
  // These are reserved for documentation, so no other route leads to them. Connecting a datagram
  // socket only picks the route, and sends nothing.
  for (const char* far_away : {"203.0.113.1", "2001:db8:ffff::1"}) {
    SocketAddress place = socket_address_of(far_away, 9);
    const UniqueFd probe(::socket(place.any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    socklen_t size = sizeof place.v6;
    if (::connect(probe.get(), &place.any, size) != 0 ||
        ::getsockname(probe.get(), &place.any, &size) != 0)
      continue;
    return is_ipv6(far_away) ? ip_text(AF_INET6, &place.v6.sin6_addr)
                             : ip_text(AF_INET, &place.v4.sin_addr);
  }
  return std::nullopt;
}

}  // namespace ckpt
