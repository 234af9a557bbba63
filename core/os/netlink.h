#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "core/base/bytes.h"

struct mnl_socket;
struct nlmsghdr;

namespace ckpt {

/// A netlink socket. It stays in the network namespace of the thread that made it. Use it from one
/// thread at a time.
class Netlink {
 public:
  /// The message is valid only during the call.
  using OnReply = std::function<void(const nlmsghdr&)>;

  /// If the kernel lacks `bus`, such as NETLINK_SOCK_DIAG, every request fails.
  explicit Netlink(int bus);

  /// Asks about one object. False if the kernel refuses.
  bool get(std::uint16_t type, Bytes request, const OnReply& on_reply);
  /// Asks about all that match. False if the list is refused or cut short.
  bool dump(std::uint16_t type, Bytes request, const OnReply& on_reply);
  /// Has the kernel make an object. Whether it did shows only in the object's effects.
  void create(std::uint16_t type, Bytes request);

 private:
  bool exchange(std::uint16_t type, std::uint16_t flags, Bytes request, const OnReply& on_reply);

  std::unique_ptr<mnl_socket, int (*)(mnl_socket*)> socket_;
  std::vector<std::byte> buffer_;
  std::uint32_t sequence_ = 0;
};

}  // namespace ckpt
