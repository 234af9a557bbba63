// bind and connect, for a job whose nodes have moved. NCCL, for one, keeps its first address for
// all its later listeners, and connects to it in order to end.

#include <arpa/inet.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "core/os/socket_address.h"
#include "core/tracker/address_book.h"
#include "core/tracker/driver.h"

namespace ckpt::tracker {
namespace {

using AddressText = std::array<char, INET6_ADDRSTRLEN>;
using SocketCall = int (*)(int, const sockaddr*, socklen_t);

// Empty for a job on one node.
constinit std::array<char, 128> book_path{};

// The job may change its variables later.
[[gnu::constructor]] void find_address_book() {
  if (const char* name = std::getenv(kAddressBookVariable))
    static_cast<void>(
        std::snprintf(book_path.data(), book_path.size(), "%s/%s", kAddressBooks, name));
}

bool look_up(const AddressText& former, unsigned port, AddressText& present) {
  const int file = ::open(book_path.data(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return false;
  struct stat status {};
  ::fstat(file, &status);
  const auto size = static_cast<std::size_t>(status.st_size);
  // A copy, since a snapshot that came now would depend on a mapped file.
  auto* copy = static_cast<char*>(std::malloc(size));
  const ssize_t got = copy != nullptr ? ::read(file, copy, size) : 0;
  ::close(file);
  const std::string_view book(copy, got > 0 ? static_cast<std::size_t>(got) : 0);
  std::array<char, sizeof former + 16> start{};
  static_cast<void>(std::snprintf(start.data(), start.size(), "\n%s %u ", former.data(), port));
  const std::size_t line = book.find(start.data());
  if (line != std::string_view::npos) {
    const char* rest = copy + line + std::strlen(start.data());
    for (std::size_t i = 0; i + 1 < present.size() && rest + i < book.end() && rest[i] != '\n'; ++i)
      present[i] = rest[i];
  }
  std::free(copy);
  return line != std::string_view::npos;
}

// The book spells an IPv4 address in one way, though a socket of IPv6 can have it too.
void bring_up_to_date(SocketAddress& place, bool is_connection) {
  const bool is_v6 = place.any.sa_family == AF_INET6;
  const bool is_mapped = is_v6 && IN6_IS_ADDR_V4MAPPED(&place.v6.sin6_addr);
  void* address = is_v6 ? static_cast<void*>(&place.v6.sin6_addr.s6_addr32[is_mapped ? 3 : 0])
                        : &place.v4.sin_addr;
  const int family = is_v6 && !is_mapped ? AF_INET6 : AF_INET;
  AddressText former{};
  AddressText present{};
  ::inet_ntop(family, address, former.data(), former.size());
  if (look_up(former, is_connection ? ntohs(place.v4.sin_port) : 0, present))
    ::inet_pton(family, present.data(), address);
}

int call_with_present(std::atomic<SocketCall>& next, const char* name, int socket,
                      const sockaddr* address, socklen_t size) {
  if (next == nullptr) next = reinterpret_cast<SocketCall>(real_dlsym()(RTLD_NEXT, name));
  SocketAddress place{.v6 = {}};
  const bool may_be_former = book_path[0] != '\0' && address != nullptr &&
                             size >= sizeof place.v4 &&
                             (address->sa_family == AF_INET ||
                              (address->sa_family == AF_INET6 && size >= sizeof place.v6));
  if (!may_be_former) return next.load()(socket, address, size);
  size = address->sa_family == AF_INET ? sizeof place.v4 : sizeof place.v6;
  std::memcpy(&place, address, size);
  const int error_number = errno;
  bring_up_to_date(place, std::strcmp(name, "connect") == 0);
  errno = error_number;
  return next.load()(socket, &place.any, size);
}

}  // namespace
}  // namespace ckpt::tracker

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's are reserved names
extern "C" {

[[gnu::visibility("default")]] int bind(int socket, const sockaddr* address,
                                        socklen_t size) noexcept {
  static constinit std::atomic<ckpt::tracker::SocketCall> next = nullptr;
  return ckpt::tracker::call_with_present(next, "bind", socket, address, size);
}

[[gnu::visibility("default")]] int connect(int socket, const sockaddr* address, socklen_t size) {
  static constinit std::atomic<ckpt::tracker::SocketCall> next = nullptr;
  return ckpt::tracker::call_with_present(next, "connect", socket, address, size);
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
