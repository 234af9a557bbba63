#include "core/os/netlink.h"

#include <libmnl/libmnl.h>

namespace ckpt {
namespace {

// The most that the kernel puts in one datagram of a dump.
constexpr std::size_t kBufferBytes = 32 * kKiB;

}  // namespace

Netlink::Netlink(int bus)
    : socket_(mnl_socket_open2(bus, SOCK_CLOEXEC), mnl_socket_close), buffer_(kBufferBytes) {}

bool Netlink::get(std::uint16_t type, Bytes request, const OnReply& on_reply) {
  return exchange(type, NLM_F_REQUEST, request, on_reply);
}

bool Netlink::dump(std::uint16_t type, Bytes request, const OnReply& on_reply) {
  return exchange(type, NLM_F_REQUEST | NLM_F_DUMP, request, on_reply);
}

void Netlink::create(std::uint16_t type, Bytes request) {
  exchange(type, NLM_F_REQUEST | NLM_F_CREATE | NLM_F_ACK, request, [](const nlmsghdr&) {});
}

bool Netlink::exchange(std::uint16_t type, std::uint16_t flags, Bytes request,
                       const OnReply& on_reply) {
  if (!socket_ || mnl_nlmsg_size(request.size()) > buffer_.size()) return false;
  nlmsghdr* header = mnl_nlmsg_put_header(buffer_.data());
  header->nlmsg_type = type;
  header->nlmsg_flags = flags;
  header->nlmsg_seq = ++sequence_;
  std::memcpy(mnl_nlmsg_put_extra_header(header, request.size()), request.data(), request.size());
  if (mnl_socket_sendto(socket_.get(), header, header->nlmsg_len) < 0) return false;

  // Not mnl_cb_run, through whose C frames `on_reply` could not throw.
  for (;;) {
    auto rest =
        static_cast<int>(mnl_socket_recvfrom(socket_.get(), buffer_.data(), buffer_.size()));
    if (rest <= 0) return false;
    for (const nlmsghdr* reply = header; mnl_nlmsg_ok(reply, rest);
         reply = mnl_nlmsg_next(reply, &rest)) {
      if (!mnl_nlmsg_seq_ok(reply, sequence_)) continue;
      if (reply->nlmsg_type == NLMSG_ERROR) return false;
      if (reply->nlmsg_type == NLMSG_DONE) {
        return mnl_nlmsg_get_payload_len(reply) < sizeof(int) ||
               *static_cast<const int*>(mnl_nlmsg_get_payload(reply)) == 0;
      }
      on_reply(*reply);
      if ((flags & NLM_F_DUMP) == 0) return true;
    }
  }
}

}  // namespace ckpt
