#pragma once

#include <functional>
#include <memory>

#include "core/base/wait.h"
#include "transport/tcp/protocol.h"
#include "transport/tcp/tls.h"

namespace ckpt {

/// How both ends prove who they are: with TLS 1.3 and a shared key, or without one not at all.
using Security = std::optional<TlsContext>;

struct Frame {
  std::string head;
  MutableBytes body;  ///< Valid until the channel's next receive().
};

/// One TCP connection that carries frames. Its calls wait, and throw a LinkError if the other end
/// has been silent for `timeout`. Use it from one thread at a time.
class Channel {
 public:
  /// Called every poll interval during a wait. It may throw to give the channel up.
  using Tick = std::function<void()>;

  Channel(const Security& security, Duration timeout, Tick tick);
  ~Channel();

  /// These throw an Error if the other end is no ckpt that this one may talk to.
  void connect(const PeerAddress& address);
  void accept(UniqueFd socket);

  bool has_read_key() const;

  /// When its latest wait began, and so since when nothing has moved if that wait failed.
  Clock::time_point waiting_since() const;

  /// Whether a frame has begun to come, or the connection has ended. If not, descriptor() becomes
  /// readable when that changes.
  bool has_input() const;
  int descriptor() const;

  void set_timeout(Duration timeout);
  void send(const std::string& head, Bytes body);
  /// The body goes to `buffer` if it fits.
  Frame receive(MutableBytes buffer);

 private:
  struct Link;
  std::unique_ptr<Link> link_;
};

/// A listening socket.
class Acceptor {
 public:
  struct Incoming {
    UniqueFd socket;
    std::string host;
  };

  /// An empty host is every address. Refuses one that cannot be had.
  explicit Acceptor(const PeerAddress& address);
  ~Acceptor();

  PeerAddress address() const;
  /// Readable when somebody calls.
  int descriptor() const;
  /// Nothing if nobody calls within `timeout`.
  std::optional<Incoming> accept(Duration timeout);

 private:
  struct Socket;
  std::unique_ptr<Socket> socket_;
};

}  // namespace ckpt
