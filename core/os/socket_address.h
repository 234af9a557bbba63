#pragma once

#include <netinet/in.h>
#include <sys/un.h>

namespace ckpt {

union SocketAddress {
  sockaddr any;
  sockaddr_in v4;
  sockaddr_in6 v6;
  sockaddr_un local;
};

}  // namespace ckpt
