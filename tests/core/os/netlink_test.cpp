#include <gtest/gtest.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <array>

#include "core/base/wait.h"
#include "core/os/privileges.h"
#include "core/os/socket_address.h"
#include "core/os/socket_diagnostics.h"
#include "core/os/time_wait.h"
#include "tests/support/data.h"

namespace ckpt {
namespace {

std::uint32_t inode_of(const UniqueFd& socket) {
  struct stat status {};
  ::fstat(socket.get(), &status);
  return static_cast<std::uint32_t>(status.st_ino);
}

UniqueFd new_socket(int family) {
  return UniqueFd(::socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0));
}

TEST(Netlink, ARefusedRequestFailsAndDoesNotWait) {
  const auto unexpected = [](const nlmsghdr&) { ADD_FAILURE(); };
  EXPECT_FALSE(Netlink(-1).get(SOCK_DIAG_BY_FAMILY, text_bytes("x"), unexpected));
  EXPECT_FALSE(Netlink(NETLINK_SOCK_DIAG).dump(SOCK_DIAG_BY_FAMILY, text_bytes("x"), unexpected));
}

TEST(SocketDiagnostics, OnlyAConnectedUnixSocketHasAPeer) {
  std::array<int, 2> ends{};
  ASSERT_EQ(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), 0);
  const UniqueFd one(ends[0]);
  const UniqueFd other(ends[1]);
  const UniqueFd lonely = new_socket(AF_UNIX);
  const auto peers = SocketDiagnostics().unix_peers();
  EXPECT_EQ(peers.at(inode_of(one)), inode_of(other));
  EXPECT_EQ(peers.at(inode_of(other)), inode_of(one));
  EXPECT_FALSE(peers.contains(inode_of(lonely)));
}

class LoopbackPort : public testing::Test {
 protected:
  void SetUp() override {
    socklen_t size = sizeof address_.v4;
    ASSERT_EQ(::bind(listener_.get(), &address_.any, size), 0);
    ASSERT_EQ(::listen(listener_.get(), 1), 0);
    ASSERT_EQ(::getsockname(listener_.get(), &address_.any, &size), 0);
  }

  std::uint16_t port() const { return ntohs(address_.v4.sin_port); }

  void add_connection() {
    clients_.push_back(new_socket(AF_INET));
    ASSERT_EQ(::connect(clients_.back().get(), &address_.any, sizeof address_.v4), 0);
    servers_.emplace_back(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
  }

  SocketAddress address_{.v4 = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}}};
  UniqueFd listener_ = new_socket(AF_INET);
  // The end that closes first gets the TIME_WAIT.
  std::vector<UniqueFd> servers_;
  std::vector<UniqueFd> clients_;
};

TEST_F(LoopbackPort, AListThatSpansDatagramsIsReadToItsEnd) {
  constexpr std::size_t kConnections = 400;
  for (std::size_t i = 0; i < kConnections; ++i) add_connection();
  EXPECT_EQ(SocketDiagnostics().tcp_sockets_at(port()).size(), kConnections + 1);
  EXPECT_FALSE(has_only_time_wait_connections(port()));
}

TEST_F(LoopbackPort, ClosedConnectionsAreFoundAndEnded) {
  add_connection();
  listener_.reset();
  servers_.clear();
  clients_.clear();
  ASSERT_TRUE(has_only_time_wait_connections(port()));
  if (!Privileges::current().admin) GTEST_SKIP() << "TCP repair mode needs root";
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(5);
  poll_until(
      [&] {
        end_time_wait_connections(port());
        return !has_only_time_wait_connections(port()) || Clock::now() > deadline;
      },
      "the port", {});
  EXPECT_TRUE(SocketDiagnostics().tcp_sockets_at(port()).empty());
}

}  // namespace
}  // namespace ckpt
