#include "transport/channel.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <sys/socket.h>

#include <asio/connect.hpp>
#include <asio/io_context.hpp>
#include <asio/ip/tcp.hpp>
#include <asio/ip/v6_only.hpp>
#include <asio/read.hpp>
#include <asio/ssl/context.hpp>
#include <asio/ssl/stream.hpp>
#include <asio/write.hpp>

#include "core/base/log.h"

namespace ckpt {

namespace {

using Tcp = asio::ip::tcp;

// The greeting is not encrypted, so the handshake repeats its version.
const std::string& key_identity() {
  static const std::string kIdentity = fmt::format("ckpt {}", kProtocolVersion);
  return kIdentity;
}

int key_slot() {
  static const int kSlot = SSL_CTX_get_ex_new_index(0, nullptr, nullptr, nullptr, nullptr);
  return kSlot;
}

unsigned copy_key(const SSL* ssl, unsigned char* into, unsigned room) {
  const auto& key = *static_cast<const Key*>(SSL_CTX_get_ex_data(SSL_get_SSL_CTX(ssl), key_slot()));
  if (room < key.size()) return 0;
  std::copy(key.begin(), key.end(), into);
  return key.size();
}

unsigned offer_key(SSL* ssl, const char* /*hint*/, char* identity, unsigned identity_room,
                   unsigned char* key, unsigned key_room) {
  identity[key_identity().copy(identity, identity_room - 1)] = '\0';
  return copy_key(ssl, key, key_room);
}

unsigned find_key(SSL* ssl, const char* identity, unsigned char* key, unsigned key_room) {
  return identity != nullptr && identity == key_identity() ? copy_key(ssl, key, key_room) : 0;
}

Error mismatch(const std::string& problem, const std::string& remedy) {
  return {Outcome::kRefused, problem, remedy};
}

void check_greeting(const Greeting& theirs, const Greeting& ours) {
  if (theirs.magic != ours.magic) {
    throw mismatch("the other end is not ckpt",
                   "Check the address, and that `ckpt serve` runs there.");
  }
  if (theirs.version != ours.version) {
    throw mismatch(fmt::format("the other end speaks protocol {}, and this ckpt {}", theirs.version,
                               ours.version),
                   "Upgrade the older one.");
  }
  if (theirs.encrypted != ours.encrypted) {
    throw mismatch(
        ours.encrypted != 0 ? "the other end runs with --insecure" : "the other end demands a key",
        "Give both ends the same --key-file, or both --insecure.");
  }
}

}  // namespace

struct Security::Tls {
  Key key;
  asio::ssl::context context{asio::ssl::context::tlsv13};
};

Security::Security(const std::optional<Key>& key) {
  if (!key) return;
  tls_ = std::make_unique<Tls>();
  tls_->key = *key;
  SSL_CTX* context = tls_->context.native_handle();
  SSL_CTX_set_ex_data(context, key_slot(), &tls_->key);
  SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256");
  SSL_CTX_set_psk_client_callback(context, offer_key);
  SSL_CTX_set_psk_server_callback(context, find_key);
  SSL_CTX_set_num_tickets(context, 0);
}

Security::~Security() = default;

struct Channel::Link {
  // One type for every operation, so that each is compiled once.
  struct Completion {
    Link* link;
    template <typename... Results>
    void operator()(const std::error_code& error, const Results&... /*results*/) const {
      link->result = error;
    }
  };

  struct Progress {
    Link* link;
    std::size_t operator()(const std::error_code& error, std::size_t /*bytes*/) const {
      link->last_heard = Clock::now();
      return error ? 0 : kBodyBytesMax;
    }
  };

  // Runs the operation that has just been started.
  std::error_code finish() {
    io.restart();
    try {
      for (last_heard = Clock::now(); io.run_for(kPollInterval), !result;) {
        tick();
        if (Clock::now() - last_heard > patience) throw LinkError("the other end has gone silent");
      }
    } catch (...) {
      // The operation refers to the caller's buffers.
      std::error_code ignored;
      socket.close(ignored);
      io.run();
      result.reset();
      throw;
    }
    return *std::exchange(result, std::nullopt);
  }

  void must_finish() {
    if (const std::error_code error = finish()) {
      const bool closed = error == asio::error::eof || error == asio::ssl::error::stream_truncated;
      throw LinkError(closed ? "the other end has closed the connection" : error.message());
    }
  }

  void write(const std::array<Bytes, 3>& parts) {
    const std::array<asio::const_buffer, 3> buffers = {{{parts[0].data(), parts[0].size()},
                                                        {parts[1].data(), parts[1].size()},
                                                        {parts[2].data(), parts[2].size()}}};
    if (stream) {
      asio::async_write(*stream, buffers, Progress{this}, Completion{this});
    } else {
      asio::async_write(socket, buffers, Progress{this}, Completion{this});
    }
    must_finish();
  }

  void read(MutableBytes into) {
    if (into.empty()) return;
    const asio::mutable_buffer buffer(into.data(), into.size());
    if (stream) {
      asio::async_read(*stream, buffer, Progress{this}, Completion{this});
    } else {
      asio::async_read(socket, buffer, Progress{this}, Completion{this});
    }
    must_finish();
  }

  void shake_hands(asio::ssl::stream_base::handshake_type role) {
    std::error_code ignored;
    socket.set_option(Tcp::no_delay(true), ignored);
    ::fcntl(socket.native_handle(), F_SETFD, FD_CLOEXEC);
    const Greeting ours{.encrypted = static_cast<std::uint16_t>(tls != nullptr)};
    Greeting theirs;
    write({bytes_of(ours)});
    read(std::as_writable_bytes(std::span(&theirs, 1)));
    check_greeting(theirs, ours);
    if (tls == nullptr) return;

    stream.emplace(socket, *tls);
    // No certificate is trusted and none is offered, so only the key can complete a handshake.
    if (role == asio::ssl::stream_base::client) stream->set_verify_mode(asio::ssl::verify_peer);
    stream->async_handshake(role, Completion{this});
    const std::error_code error = finish();
    if (error && error.category() != asio::error::get_ssl_category())
      throw LinkError(error.message());
    // OpenSSL counts a handshake on a shared key as a resumed session.
    if (error || SSL_session_reused(stream->native_handle()) != 1) {
      log::detail("TLS: " + error.message());
      throw mismatch("the other end has another key", "Give both ends copies of one --key-file.");
    }
  }

  asio::ssl::context* tls = nullptr;
  Duration patience{};
  Tick tick;
  asio::io_context io{1};
  Tcp::socket socket{io};
  std::optional<asio::ssl::stream<Tcp::socket&>> stream;
  std::optional<std::error_code> result;
  Clock::time_point last_heard;
  std::vector<std::byte> big_body;
};

Channel::Channel(const Security& security, Duration patience, Tick tick)
    : link_(std::make_unique<Link>()) {
  link_->tls = security.tls_ ? &security.tls_->context : nullptr;
  link_->patience = patience;
  link_->tick = std::move(tick);
}

Channel::~Channel() = default;

void Channel::set_patience(Duration patience) { link_->patience = patience; }

void Channel::connect(const PeerAddress& address) {
  std::error_code error;
  const auto endpoints = Tcp::resolver(link_->io).resolve(
      address.host, std::to_string(address.port), Tcp::resolver::numeric_service, error);
  if (error) throw LinkError(error.message());
  asio::async_connect(link_->socket, endpoints, Link::Completion{link_.get()});
  link_->must_finish();
  link_->shake_hands(asio::ssl::stream_base::client);
}

void Channel::accept(UniqueFd socket) {
  std::error_code error;
  link_->socket.assign(Tcp::v6(), socket.get(), error);  // the family matters only for addresses
  if (error) throw LinkError(error.message());
  socket.release();
  link_->shake_hands(asio::ssl::stream_base::server);
}

void Channel::send(const std::string& head, Bytes body) {
  const FrameHeader header = make_frame_header(text_bytes(head), body, link_->tls != nullptr);
  link_->write({bytes_of(header), text_bytes(head), body});
}

Frame Channel::receive(MutableBytes buffer) {
  FrameHeader header;
  link_->big_body = std::vector<std::byte>();
  link_->read(std::as_writable_bytes(std::span(&header, 1)));
  if (!is_valid(header)) throw LinkError("a frame's header is damaged");
  if (header.body_bytes > buffer.size()) {
    link_->big_body.resize(header.body_bytes);
    buffer = link_->big_body;
  }
  Frame frame{std::string(header.head_bytes, '\0'), buffer.first(header.body_bytes)};
  link_->read(std::as_writable_bytes(std::span(frame.head)));
  link_->read(frame.body);
  if (link_->tls == nullptr &&
      header.content_check != content_check(text_bytes(frame.head), frame.body)) {
    throw LinkError("a frame was damaged on its way");
  }
  return frame;
}

struct Acceptor::Socket {
  asio::io_context io{1};
  Tcp::acceptor acceptor{io};
};

Acceptor::Acceptor(const PeerAddress& address) : socket_(std::make_unique<Socket>()) {
  Tcp::acceptor& acceptor = socket_->acceptor;
  try {
    // Of a name's addresses, the first; for no name, one that takes both families if IPv6 is on.
    const bool has_v6 = static_cast<bool>(UniqueFd(::socket(AF_INET6, SOCK_STREAM, 0)));
    const std::string host = !address.host.empty() ? address.host : has_v6 ? "::" : "0.0.0.0";
    const Tcp::endpoint endpoint =
        *Tcp::resolver(socket_->io)
             .resolve(host, std::to_string(address.port), Tcp::resolver::numeric_service)
             .begin();
    acceptor.open(endpoint.protocol());
    acceptor.set_option(Tcp::acceptor::reuse_address(true));
    if (endpoint.address().is_v6()) acceptor.set_option(asio::ip::v6_only(false));
    acceptor.bind(endpoint);
    acceptor.listen();
    acceptor.non_blocking(true);
  } catch (const std::system_error& error) {
    throw Error(Outcome::kRefused,
                fmt::format("cannot listen at {}: {}", address.name(), error.code().message()),
                "Give an address of this host, and a port that is free.");
  }
}

Acceptor::~Acceptor() = default;

PeerAddress Acceptor::address() const {
  const Tcp::endpoint endpoint = socket_->acceptor.local_endpoint();
  return {endpoint.address().to_string(), endpoint.port()};
}

std::optional<Acceptor::Caller> Acceptor::accept(Duration patience) {
  pollfd watched{socket_->acceptor.native_handle(), POLLIN, 0};
  if (::poll(&watched, 1, static_cast<int>(patience.count())) <= 0) return std::nullopt;
  std::error_code error;
  Tcp::endpoint from;
  Tcp::socket socket = socket_->acceptor.accept(from, error);
  if (!error) return Caller{UniqueFd(socket.release(error)), from.address().to_string()};
  std::this_thread::sleep_for(kPollInterval);  // out of descriptors, perhaps
  return std::nullopt;
}

}  // namespace ckpt
