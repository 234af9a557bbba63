#include "core/resources/sockets/hidden_options.h"

#include <arpa/inet.h>
#include <linux/sock_diag.h>
#include <netinet/ip.h>
#include <netinet/ip_icmp.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include "core/base/ranges.h"
#include "core/os/namespaces.h"
#include "core/os/unix_socket.h"

namespace ckpt {
namespace {

// What the kernel has allocated for the socket's keys, filters and the like.
std::uint32_t option_bytes(int socket) {
  return option_of<std::array<std::uint32_t, SK_MEMINFO_VARS>>(socket,
                                                               SO_MEMINFO)[SK_MEMINFO_OPTMEM];
}

std::string value_for(const SocketDiagnostics::TcpKey& key, int domain) {
  tcp_md5sig value{.tcpm_flags = TCP_MD5SIG_FLAG_PREFIX,
                   .tcpm_prefixlen = key.prefix_bits,
                   .tcpm_keylen = std::min<std::uint16_t>(key.length, TCP_MD5SIG_MAXKEYLEN)};
  std::ranges::copy(key.bytes, value.tcpm_key);
  const MutableBytes address = std::as_writable_bytes(std::span(&value.tcpm_addr, 1));
  if (domain == AF_INET) {
    store(address, sockaddr_in{AF_INET, 0, {key.address[0]}});
  } else {
    const std::array<std::uint32_t, 4> mapped = {0, 0, htonl(0xffff), key.address[0]};
    const Bytes peer = bytes_of(key.family == AF_INET ? mapped : key.address);
    store(address, sockaddr_in6{.sin6_family = AF_INET6, .sin6_addr = load<in6_addr>(peer)});
  }
  return std::string(text_of(bytes_of(value)));
}

// Asks for a route without a gateway to a group, which a socket with an interface always gets. With
// these flags the kernel sends nothing, not even what the job has left pending.
bool has_direct_multicast_route(int socket) {
  constexpr int kProbe = 0x10;                      // MSG_PROBE
  constexpr std::uint32_t kTestGroup = 0xe9fc0001;  // of RFC 6676
  sockaddr_in group{AF_INET, htons(9), {htonl(kTestGroup)}};
  // An empty IP_PKTINFO keeps the socket's own address from choosing an interface.
  alignas(cmsghdr) std::array<std::byte, CMSG_SPACE(sizeof(in_pktinfo))> control{};
  store(control, cmsghdr{CMSG_LEN(sizeof(in_pktinfo)), SOL_IP, IP_PKTINFO});
  // A raw or a ping socket wants a header to look at. Any other would send it, and the job may have
  // given that descriptor's number to one by now.
  std::array<std::uint8_t, sizeof(iphdr)> header = {ICMP_ECHO};
  const bool wants_header =
      option_of(socket, SO_DOMAIN) == AF_INET &&
      (option_of(socket, SO_TYPE) == SOCK_RAW || option_of(socket, SO_PROTOCOL) == IPPROTO_ICMP);
  iovec content{header.data(), wants_header ? header.size() : 0};
  const msghdr message{.msg_name = &group,
                       .msg_namelen = sizeof group,
                       .msg_iov = &content,
                       .msg_iovlen = 1,
                       .msg_control = control.data(),
                       .msg_controllen = control.size()};
  return ::sendmsg(socket, &message,
                   kProbe | MSG_CONFIRM | MSG_MORE | MSG_DONTROUTE | MSG_DONTWAIT | MSG_NOSIGNAL) >=
         0;
}

}  // namespace

std::optional<std::vector<std::string>> TcpKeys::of(const JobSocket& socket, int copy) {
  if (socket.protocol != IPPROTO_TCP || socket.near.type != SOCK_STREAM || option_bytes(copy) == 0)
    return std::vector<std::string>();
  if (!known_) {
    SocketDiagnostics::KeysByInode& known = known_.emplace();
    // A socket is known only in the network namespace that it was made in: the job's, or ours.
    const auto ask = [&] { known.merge(SocketDiagnostics().tcp_keys()); };
    ask();
    if (!share_namespace(socket.pid, ::getpid(), "net")) Namespaces::of(socket.pid).run(ask);
  }
  if (const auto keys = known_->find(stat_of(copy).st_ino); keys != known_->end())
    return transformed(keys->second,
                       [&](const auto& key) { return value_for(key, socket.domain); });
  // A filter would explain that memory.
  socklen_t filter_length = 0;
  ::getsockopt(copy, SOL_SOCKET, SO_GET_FILTER, nullptr, &filter_length);
  return filter_length > 0 ? std::optional(std::vector<std::string>()) : std::nullopt;
}

bool give_tcp_key(int socket, const std::string& value) {
  const std::uint32_t before = option_bytes(socket);
  if (::setsockopt(socket, SOL_TCP, TCP_MD5SIG_EXT, value.data(),
                   static_cast<socklen_t>(value.size())) != 0)
    return false;
  const tcp_info info = option_of(socket, TCP_INFO, tcp_info(), SOL_TCP);
  if (info.tcpi_state != TCP_LISTEN || option_bytes(socket) == before) return true;
  for (std::uint32_t waiting = info.tcpi_unacked; waiting > 0; --waiting)
    UniqueFd(::accept4(socket, nullptr, nullptr, SOCK_CLOEXEC)).reset();
  return true;
}

bool uses_tcp_ao(const JobSocket& socket, int copy) {
  constexpr int kInfo = 40;  // TCP_AO_INFO, which a socket without any of that does not have
  std::uint32_t flags = 0;
  socklen_t size = sizeof flags;
  return socket.protocol == IPPROTO_TCP && socket.near.type == SOCK_STREAM &&
         ::getsockopt(copy, SOL_TCP, kInfo, &flags, &size) == 0;
}

bool has_numbered_multicast_interface(const JobSocket& socket, int copy) {
  const bool is_raw = socket.domain == AF_INET && socket.near.type == SOCK_RAW;
  // The question would give a port to a socket that has none.
  const bool has_port = socket.near.type == SOCK_DGRAM && socket.near.port != 0 &&
                        (socket.protocol == IPPROTO_UDP || socket.protocol == IPPROTO_ICMP);
  if ((!is_raw && !has_port) || option_of(copy, IP_MULTICAST_IF, 0, SOL_IP) != 0 ||
      option_of(copy, SO_BINDTOIFINDEX) != 0 || !has_direct_multicast_route(copy))
    return false;
  UniqueFd fresh;
  const auto open = [&] { fresh = UniqueFd(::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0)); };
  share_namespace(socket.pid, ::getpid(), "net") ? open() : Namespaces::of(socket.pid).run(open);
  return fresh && !has_direct_multicast_route(fresh.get());
}

}  // namespace ckpt
