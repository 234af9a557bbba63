#pragma once

#include <list>

#include "transport/tcp/channel.h"
#include "transport/tcp/request_handler.h"

namespace ckpt {

/// Takes connections, and serves each on a thread of its own.
class Server {
 public:
  /// Starts to listen. `handler` must outlive it.
  Server(const PeerAddress& address, RequestHandler& handler, Cancellation cancellation = {},
         const Path& read_key_file = {});
  /// Closes every connection, once the request that it is in has been carried out.
  ~Server();

  PeerAddress address() const { return acceptor_.address(); }
  /// Serves until it is cancelled, or until `maintenance`, which it calls about once a second, is
  /// false.
  void run(const std::function<bool()>& maintenance);

 private:
  struct Connection {
    std::string host;
    Clock::time_point start = Clock::now();
    std::atomic<bool> is_trusted = false;
    std::atomic<bool> must_close = false;
    std::future<void> thread;
  };

  void make_room();
  void serve(Connection& connection, UniqueFd socket);
  void serve_requests(Channel& channel, const std::string& host);

  const Security security_;
  Acceptor acceptor_;
  RequestHandler& handler_;
  const Cancellation cancellation_;
  std::atomic<unsigned> trusted_ = 0;
  std::list<Connection> connections_;
};

}  // namespace ckpt
