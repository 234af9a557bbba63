#include "tools/service/supervision/node_network.h"

#include <fcntl.h>
#include <sys/socket.h>

#include "core/base/log.h"
#include "core/encryption/cipher.h"
#include "transport/tcp/channel.h"

namespace ckpt::service {
namespace {

// For a handshake, or for the rest of a message. The supervisor does nothing else meanwhile.
constexpr Duration kLinePatience = std::chrono::seconds(5);

class TlsLine final : public group::Line {
 public:
  /// `connect` gets the channel.
  TlsLine(std::shared_ptr<const Security> security, const std::function<void(Channel&)>& connect)
      : security_(std::move(security)), channel_(*security_, kLinePatience, [] {}) {
    connect(channel_);
    // The job may have listened at the port that this has been given.
    const int yes = 1;
    ::setsockopt(channel_.descriptor(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  }

  int descriptor() const override { return channel_.descriptor(); }
  void send(const std::string& text) override { channel_.send("", text_bytes(text)); }

  std::optional<std::string> receive() override {
    if (!channel_.has_input()) return std::nullopt;
    const MutableBytes body = channel_.receive({}).body;
    return std::string(reinterpret_cast<const char*>(body.data()), body.size());
  }

 private:
  const std::shared_ptr<const Security> security_;
  Channel channel_;
};

class TlsDoor final : public group::Door {
 public:
  TlsDoor(const PeerAddress& address, std::string secret, const Key& key)
      : acceptor_(address),
        invitation_{address.host, acceptor_.address().port, std::move(secret)},
        security_(std::make_shared<Security>(std::in_place, key)) {
    ::fcntl(acceptor_.descriptor(), F_SETFD, FD_CLOEXEC);
  }
  // Forks of the supervisor would keep it listening.
  ~TlsDoor() override { ::shutdown(acceptor_.descriptor(), SHUT_RDWR); }

  Invitation invitation() const override { return invitation_; }
  int descriptor() const override { return acceptor_.descriptor(); }

  std::unique_ptr<group::Line> admit() override {
    std::unique_ptr<group::Line> line;
    if (std::optional<Acceptor::Incoming> incoming = acceptor_.accept(Duration(0))) {
      log::if_fails(log::detail, [&] {
        line = std::make_unique<TlsLine>(
            security_, [&](Channel& channel) { channel.accept(std::move(incoming->socket)); });
      });
    }
    return line;
  }

 private:
  Acceptor acceptor_;
  const Invitation invitation_;
  const std::shared_ptr<const Security> security_;
};

}  // namespace

NodeNetwork::NodeNetwork(const Location& series, const Settings& settings) {
  const std::optional<Path>& key_file = settings.credentials.key_file;
  const bool is_on_server = series.kind == Location::Kind::kPeer;
  for (const std::optional<Key>& key :
       {settings.encrypt_key, key_in(is_on_server ? key_file.value_or("") : "")}) {
    if (key) series_keys_.append(key->begin(), key->end());
  }
}

Key NodeNetwork::key_for(const std::string& secret) const {
  // Half of its hex digits, which have 128 bits, as the cipher's key has.
  Key key{};
  sha256_of(text_bytes(secret + series_keys_))
      .copy(reinterpret_cast<char*>(key.data()), key.size());
  return key;
}

std::unique_ptr<group::Door> NodeNetwork::open(const std::string& address, std::uint16_t port) {
  const std::string secret = random_id() + random_id();
  return std::make_unique<TlsDoor>(PeerAddress{address, port}, secret, key_for(secret));
}

std::unique_ptr<group::Line> NodeNetwork::call(const Invitation& invitation) {
  return std::make_unique<TlsLine>(
      std::make_shared<Security>(std::in_place, key_for(invitation.secret)), [&](Channel& channel) {
        channel.connect({invitation.address, invitation.port});
      });
}

}  // namespace ckpt::service
