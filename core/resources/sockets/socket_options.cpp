// The options and multicast groups of sockets that CRIU does not keep.

#include <arpa/inet.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <netinet/udp.h>
#include <sys/ioctl.h>

#include <future>

#include "core/os/unix_socket.h"
#include "core/resources/kind.h"
#include "core/resources/sockets/hidden_options.h"

namespace ckpt::kinds {
namespace socket_options {

// By number, since headers lack the newer ones, and in an order in which they can be set. A kernel
// that lacks one has no value for it. Left out are those that only report, and those that CRIU
// keeps.
std::vector<std::pair<int, std::vector<int>>> options_for(const JobSocket& socket) {
  std::vector<std::pair<int, std::vector<int>>> all = {
      // DEBUG, TIMESTAMP, TIMESTAMPNS, TIMESTAMPING, RXQ_OVFL, WIFI_STATUS, PEEK_OFF, NOFCS,
      // LOCK_FILTER,
      // SELECT_ERR_QUEUE, BUSY_POLL, MAX_PACING_RATE, ZEROCOPY, TXTIME, three TIMESTAMP*_NEW,
      // PREFER_BUSY_POLL, RESERVE_MEM, TXREHASH, RCVMARK, PASSPIDFD, RCVPRIORITY, PASSRIGHTS
      {SOL_SOCKET, {1,  29, 35, 37, 40, 41, 42, 43, 44, 45, 46, 47,
                    60, 61, 63, 64, 65, 69, 73, 74, 75, 76, 82, 83}}};
  const auto add = [&](bool applies, int level, std::vector<int> names) {
    if (applies) all.emplace_back(level, std::move(names));
  };
  const bool is_internet = socket.domain == AF_INET || socket.domain == AF_INET6;
  const bool is_tcp = is_internet && socket.near.type == SOCK_STREAM;
  // TOS, TTL, OPTIONS, ROUTER_ALERT, RECVOPTS, RETOPTS, PKTINFO, MTU_DISCOVER, RECVERR, RECVTTL,
  // RECVTOS, PASSSEC, TRANSPARENT, RECVORIGDSTADDR, MINTTL, CHECKSUM, BIND_ADDRESS_NO_PORT,
  // RECVFRAGSIZE, RECVERR_RFC4884, MULTICAST_LOOP, MULTICAST_ALL, UNICAST_IF, LOCAL_PORT_RANGE
  add(is_internet, SOL_IP,
      {1, 2, 4, 5, 6, 7, 8, 10, 11, 12, 13, 18, 19, 20, 21, 23, 24, 25, 26, 34, 49, 50, 51});
  add(is_internet && !is_tcp, SOL_IP, {IP_MULTICAST_IF, IP_MULTICAST_TTL});
  // Five of RFC 2292, CHECKSUM, FLOWINFO, UNICAST_HOPS, MULTICAST_LOOP, ROUTER_ALERT, MTU_DISCOVER,
  // RECVERR, MULTICAST_ALL, ROUTER_ALERT_ISOLATE, RECVERR_RFC4884, FLOWINFO_SEND, RECVHOPLIMIT, the
  // extension headers and their RECV*, RECVPATHMTU, DONTFRAG, RECVTCLASS, TCLASS, AUTOFLOWLABEL,
  // ADDR_PREFERENCES, MINHOPCOUNT, RECVORIGDSTADDR, TRANSPARENT, UNICAST_IF, RECVFRAGSIZE
  add(socket.domain == AF_INET6, SOL_IPV6,
      {2,  3,  4,  5,  8,  7,  11, 16, 19, 22, 23, 25, 29, 30, 31, 33, 51, 53,
       54, 55, 56, 57, 58, 59, 60, 62, 66, 67, 70, 72, 73, 74, 75, 76, 77});
  add(socket.domain == AF_INET6 && !is_tcp, SOL_IPV6, {IPV6_MULTICAST_IF, IPV6_MULTICAST_HOPS});
  // SYNCNT, LINGER2, WINDOW_CLAMP, QUICKACK, CONGESTION, THIN_LINEAR_TIMEOUTS, USER_TIMEOUT,
  // NOTSENT_LOWAT, SAVE_SYN, FASTOPEN_NO_COOKIE, INQ, TX_DELAY, RTO_MAX_MS, RTO_MIN_US,
  // DELACK_MAX_US
  add(is_tcp, SOL_TCP, {7, 8, 10, 12, 13, 16, 18, 25, 27, 34, 36, 37, 44, 45, 46});
  // A connection reports its present state under these, or is past them.
  add(is_tcp && !socket.is_inner, SOL_TCP,
      {TCP_MAXSEG, TCP_DEFER_ACCEPT, TCP_FASTOPEN, TCP_FASTOPEN_CONNECT, TCP_FASTOPEN_KEY});
  add(!socket.is_inner, SOL_SOCKET, {SO_INCOMING_CPU});
  add(!is_internet, SOL_SOCKET, {SO_REUSEADDR});
  // Two of UDP-Lite, ENCAP, NO_CHECK6_TX, NO_CHECK6_RX, SEGMENT, GRO
  add(is_internet && socket.near.type == SOCK_DGRAM, SOL_UDP, {10, 11, 100, 101, 102, 103, 104});
  // PKTINFO, BROADCAST_ERROR, NO_ENOBUFS, LISTEN_ALL_NSID, CAP_ACK, EXT_ACK, GET_STRICT_CHK
  add(socket.domain == AF_NETLINK, SOL_NETLINK, {3, 4, 5, 8, 10, 11, 12});
  // TX_HAS_OFF, QDISC_BYPASS, IGNORE_OUTGOING
  add(socket.domain == AF_PACKET, SOL_PACKET, {19, 20, 23});
  return all;
}

// It is asked some sixty times for each socket within the pause, so most answers allocate nothing.
std::optional<std::string> value_of(int socket, int level, int name, std::span<char> buffer = {}) {
  std::array<char, 256> usual{};
  if (buffer.empty()) buffer = usual;
  auto size = static_cast<socklen_t>(buffer.size());
  if (::getsockopt(socket, level, name, buffer.data(), &size) != 0) return std::nullopt;
  return std::string(buffer.data(), std::min<std::size_t>(size, buffer.size()));
}

std::string text_of(const auto& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

struct Group {
  int level = 0;
  std::string interface;
  group_filter filter{};
};

// The kernel lists the groups that some socket of the process's network is in, but not which.
std::vector<Group> groups_around(pid_t pid) {
  std::vector<Group> groups;
  std::vector<std::string_view> device;
  const auto add = [&](int level, const auto& address) {
    Group& group = groups.emplace_back(Group{level, std::string(device[1])});
    group.filter.gf_interface = static_cast<std::uint32_t>(leading_number(device[0]).value_or(0));
    std::memcpy(&group.filter.gf_group, &address, sizeof address);
  };
  const auto word = [](std::string_view digits) {
    return static_cast<std::uint32_t>(leading_number(digits, 16).value_or(0));
  };
  const std::vector<std::string> ipv4 = lines_of(proc_path(pid, "net/igmp"));
  for (const std::string& line : ipv4) {
    if (!line.starts_with('\t')) device = split(line, "\t :");
    if (line.starts_with('\t') && device.size() > 1)
      add(SOL_IP, sockaddr_in{AF_INET, 0, {word(trimmed(line))}});
  }
  for (const std::string& line : lines_of(proc_path(pid, "net/igmp6"))) {
    if ((device = split(line, " ")).size() < 3 || device[2].size() != 32) continue;
    sockaddr_in6 address{AF_INET6};
    for (std::size_t i = 0; i < 4; ++i)
      address.sin6_addr.s6_addr32[i] = htonl(word(device[2].substr(8 * i, 8)));
    add(SOL_IPV6, address);
  }
  return groups;
}

// A connection to the outside is closed, or kept as it is.
bool is_made_again(const JobSocket& socket) { return socket.far.port == 0 || socket.is_inner; }

class Reader {
 public:
  explicit Reader(std::vector<SocketOption>& found) : found_(found) {}

  void read(const JobSocket& socket) {
    const UniqueFd copy = copy_descriptor(socket.pid, socket.fd);
    const auto add = [&](int level, int name, const std::string& value,
                         const std::string& interface) {
      if (!inner_ids_.contains(socket.pid)) inner_ids_[socket.pid] = inner_id(socket.pid);
      found_.push_back({inner_ids_[socket.pid], socket.fd, level, name, value, interface});
    };
    for (const auto& [level, name, usual] : defaults_for(socket)) {
      const std::optional<std::string> value = value_of(copy.get(), level, name);
      if (!value || value == usual) continue;
      ifreq named{};
      if (level == SOL_IPV6 && name == IPV6_MULTICAST_IF) {
        named.ifr_ifindex = load<int>(text_bytes(*value));
        ::ioctl(copy.get(), SIOCGIFNAME, &named);
      }
      add(level, name, *value, named.ifr_name);
    }
    for (const std::string& key : keys_.of(socket, copy.get()).value_or(std::vector<std::string>()))
      add(SOL_TCP, TCP_MD5SIG_EXT, key, "");
    if ((socket.domain != AF_INET && socket.domain != AF_INET6) || socket.near.type == SOCK_STREAM)
      return;
    if (!groups_) groups_ = groups_around(socket.pid);
    for (auto [level, interface, filter] : *groups_) {
      constexpr std::uint32_t kSourcesMax = 64;
      filter.gf_numsrc = kSourcesMax;
      std::string question = text_of(filter);
      question.resize(GROUP_FILTER_SIZE(kSourcesMax));
      if (const auto value = value_of(copy.get(), level, MCAST_MSFILTER, question))
        add(level, MCAST_MSFILTER, *value, interface);
    }
  }

 private:
  using Defaults = std::vector<std::tuple<int, int, std::optional<std::string>>>;

  const Defaults& defaults_for(const JobSocket& socket) {
    const auto [place, is_new] =
        defaults_.try_emplace({socket.domain, socket.near.type, socket.protocol,
                               socket.is_listening ? 1
                               : socket.is_inner   ? 2
                                                   : 0});
    if (!is_new) return place->second;
    const UniqueFd fresh(::socket(socket.domain, socket.near.type | SOCK_CLOEXEC, socket.protocol));
    for (const auto& [level, names] : options_for(socket)) {
      for (const int name : names)
        place->second.emplace_back(level, name, value_of(fresh.get(), level, name));
    }
    // CRIU leaves that on.
    if (socket.is_inner) place->second.emplace_back(SOL_SOCKET, SO_REUSEPORT, text_of(1));
    return place->second;
  }

  std::vector<SocketOption>& found_;
  std::map<std::array<int, 4>, Defaults> defaults_;
  std::optional<std::vector<Group>> groups_;
  TcpKeys keys_;
  PidMap inner_ids_;
};

// On the workers, and beside the copying of the job's pages, to spare the pause.
class Options final : public Capture {
 public:
  explicit Options(const CaptureScope& scope) : pipeline_(scope.pipeline) {}

  void after_freeze(const JobResources& job) override {
    found_ = std::async(std::launch::async, [this, &job] {
      constexpr std::size_t kSocketsPerBatch = 64;
      const auto batches = batches_of(job.sockets.all, kSocketsPerBatch);
      std::vector<std::vector<SocketOption>> found(batches.size());
      pipeline_.for_each(batches.size(), [&](std::size_t i) {
        Reader reader(found[i]);
        for (const JobSocket& socket : batches[i]) {
          if (is_made_again(socket)) reader.read(socket);
        }
      });
      return found;
    });
  }
  void capture(const JobResources& /*job*/, ChunkStore& /*store*/, ChunkStore& /*spool*/,
               Manifest& manifest) override {
    for (const std::vector<SocketOption>& batch : found_.get())
      std::ranges::copy(batch, std::back_inserter(manifest.socket_options));
  }

 private:
  Pipeline& pipeline_;
  std::future<std::vector<std::vector<SocketOption>>> found_;
};

// CRIU makes every connection as root.
void check_peer(const SaveCheck& check, const JobSocket& socket, int copy) {
  const uid_t peer = option_of<ucred>(copy, SO_PEERCRED).uid;
  if (peer == 0 || peer == static_cast<uid_t>(-1) || socket.is_listening ||
      check.resources.sockets.outer.contains(socket.target))
    return;
  const std::string users = keyed_value(proc_path(socket.pid, "status"), "Uid").value_or("");
  if (users.empty() || std::ranges::count(split(users, "\t"), std::to_string(peer)) > 0) return;
  check.blockers.add({socket.pid,
                      fmt::format("process {} has a connection to user {} (fd {}), and SO_PEERCRED "
                                  "would say that it is to root",
                                  socket.pid, peer, socket.fd),
                      "Make sure that the job does not ask again.", ErrorId::kPeerCredentials,
                      Blocker::Weight::kDiffers});
}

void check_hidden(const SaveCheck& check, const JobSocket& socket, int copy, TcpKeys& keys) {
  const auto refuse = [&](const char* what, const char* remedy) {
    check.blockers.add({socket.pid,
                        fmt::format("process {} {} (fd {}), which ckpt cannot save, and "
                                    "would come back without",
                                    socket.pid, what, socket.fd),
                        remedy, ErrorId::kSocketOption, Blocker::Weight::kDiffers});
  };
  if (is_made_again(socket) && uses_tcp_ao(socket, copy)) {
    refuse("has TCP-AO keys", "Have the job close that socket first, or use TCP-MD5 or TLS.");
  } else if (is_made_again(socket) && !keys.of(socket, copy)) {
    refuse("may have TCP-MD5 keys",
           "Run the command with CAP_NET_ADMIN, once that socket listens or is connected.");
  }
  if (has_numbered_multicast_interface(socket, copy)) {
    refuse("has a multicast interface that it chose by number",
           "Have the job give IP_MULTICAST_IF the interface's address.");
  }
}

void check_job(const SaveCheck& check) {
  TcpKeys keys;
  for (const JobSocket& socket : check.resources.sockets.all) {
    const UniqueFd copy = copy_descriptor(socket.pid, socket.fd);
    check_hidden(check, socket, copy.get(), keys);
    const OpenFile file{.fd = socket.fd, .pid = socket.pid};
    if (socket.domain == AF_UNIX) {
      check_peer(check, socket, copy.get());
    } else if (socket.is_inner && !value_of(copy.get(), SOL_TCP, TCP_ULP).value_or("").empty()) {
      check.blockers.add(undumpable(file, "a connection whose TLS the kernel does",
                                    "Turn kernel TLS off in the job."));
    } else if (socket.near.type == SOCK_DGRAM && option_of(copy.get(), UDP_CORK, 0, SOL_UDP) != 0) {
      check.blockers.add(undumpable_now(file, "a corked UDP socket", "sent its datagram"));
    }
  }
}

// False, with errno set, on failure.
bool give(int socket, SocketOption option) {
  const auto set = [&](int name, const void* value, std::size_t size) {
    return ::setsockopt(socket, option.level, name, value, static_cast<socklen_t>(size)) == 0;
  };
  std::string& value = option.value;
  if (option.level == SOL_TCP && option.name == TCP_MD5SIG_EXT) return give_tcp_key(socket, value);
  if (!option.interface.empty()) {
    ifreq named{};
    option.interface.copy(named.ifr_name, IFNAMSIZ - 1);
    if (::ioctl(socket, SIOCGIFINDEX, &named) != 0) return false;
    value.replace(0, sizeof named.ifr_ifindex, text_of(named.ifr_ifindex));
  }
  if (option.interface.empty() || option.name != MCAST_MSFILTER)
    return value_of(socket, option.level, option.name) == value ||
           set(option.name, value.data(), value.size());
  // A filter starts as a group_req does. A socket from an activator may be in the group already.
  return (set(MCAST_JOIN_GROUP, value.data(), std::min(value.size(), sizeof(group_req))) ||
          errno == EADDRINUSE) &&
         set(MCAST_MSFILTER, value.data(), value.size());
}

void finish_restore(const RestoreScope& scope, const BuiltJob& job) {
  Blockers blockers({}, {.warnings = &scope.warnings});
  for (const SocketOption& option : scope.manifest.socket_options) {
    const UniqueFd socket = copy_descriptor(job.pids.at(option.pid), option.fd);
    if (give(socket.get(), option)) continue;
    const int error_number = errno;
    const std::string what = option.interface.empty()
                                 ? fmt::format("option {} of level {}", option.name, option.level)
                                 : "multicast group or route on " + option.interface;
    blockers.add(
        {0, os_error("give one of the job's sockets its " + what, error_number).what(),
         "The job goes on without it. Restore it on a host that is like its own, if it needs that.",
         ErrorId::kSocketOption, Blocker::Weight::kWarns});
  }
}

}  // namespace socket_options

const Kind kSocketOptions = {.check_job = socket_options::check_job,
                             .capture = make<socket_options::Options>,
                             .finish_restore = socket_options::finish_restore};

}  // namespace ckpt::kinds
