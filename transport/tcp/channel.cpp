#include "transport/tcp/channel.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/socket.h>

#include <asio/connect.hpp>
#include <asio/io_context.hpp>
#include <asio/ip/tcp.hpp>
#include <asio/ip/v6_only.hpp>

#include "core/os/subprocess.h"

namespace ckpt {

namespace {

using Tcp = asio::ip::tcp;

Error mismatch(const std::string& problem, const std::string& remedy) {
  return {Outcome::kRefused, problem, remedy, ErrorId::kPeerMismatch};
}

void check_greeting(const Greeting& theirs, const Greeting& ours) {
  if (theirs.magic != ours.magic) {
    throw mismatch("the other end is not ckpt",
                   "Check the address, and that `ckpt serve` runs there.");
  }
  if (theirs.version != ours.version) {
    throw mismatch(fmt::format("the other end speaks protocol {}, and this ckpt {}", theirs.version,
                               ours.version),
                   "Upgrade ckpt on both nodes to the same release.");
  }
  if (theirs.encrypted != ours.encrypted) {
    throw mismatch(
        ours.encrypted != 0 ? "the other end runs with --insecure" : "the other end demands a key",
        "Give both ends the same --key-file, or both --insecure.");
  }
}

}  // namespace

struct Channel::Link final : ByteStream {
  Link(const Security& security, Duration first_timeout, Tick on_tick)
      : tls(security), timeout(first_timeout), tick(std::move(on_tick)) {}

  // Starts an operation with a completion handler, and runs it.
  template <typename Start>
  void await(Start start) {
    std::optional<std::error_code> result;
    start([&result](const std::error_code& error, const auto&... /*more*/) { result = error; });
    io.restart();
    try {
      for (waiting_since = Clock::now(); !result; io.run_for(kPollInterval)) {
        tick();
        if (Clock::now() - waiting_since > timeout)
          throw LinkError("the other end has gone silent");
      }
    } catch (...) {
      std::error_code ignored;
      socket.close(ignored);
      io.run();
      throw;
    }
    if (*result) throw LinkError(result->message());
  }

  // Repeats `transfer` until the socket is ready for it.
  template <typename Transfer>
  std::size_t when_ready(Tcp::socket::wait_type direction, Transfer transfer) {
    for (;;) {
      std::error_code error;
      const std::size_t size = transfer(error);
      if (!error) return size;
      if (error == asio::error::eof) throw LinkError("the other end has closed the connection");
      if (error != asio::error::would_block) throw LinkError(error.message());
      await([&](auto handler) { socket.async_wait(direction, handler); });
    }
  }

  std::size_t read_some(MutableBytes into) override {
    return when_ready(Tcp::socket::wait_read, [&](std::error_code& error) {
      return socket.read_some(asio::buffer(into.data(), into.size()), error);
    });
  }

  void write(std::span<const Bytes> parts) override {
    std::vector<asio::const_buffer> rest;
    for (const Bytes part : parts) rest.emplace_back(part.data(), part.size());
    while (asio::buffer_size(rest) > 0) {
      std::size_t sent = when_ready(Tcp::socket::wait_write, [&](std::error_code& error) {
        return socket.write_some(rest, error);
      });
      for (asio::const_buffer& part : rest) {
        const std::size_t taken = std::min(sent, part.size());
        part += taken;
        sent -= taken;
      }
    }
  }

  ByteStream& stream() { return secured ? *secured : *this; }

  void read(MutableBytes into) {
    while (!into.empty()) into = into.subspan(stream().read_some(into));
  }

  void shake_hands(TlsContext::Role role) {
    std::error_code ignored;
    socket.set_option(Tcp::no_delay(true), ignored);
    socket.non_blocking(true, ignored);
    ::fcntl(socket.native_handle(), F_SETFD, FD_CLOEXEC);
    const Greeting ours{.encrypted = static_cast<std::uint16_t>(tls.has_value())};
    Greeting theirs;
    write(std::array{bytes_of(ours)});
    read(std::as_writable_bytes(std::span(&theirs, 1)));
    check_greeting(theirs, ours);
    if (!tls) return;
    secured = tls->secure(*this, role);
    if (!secured) {
      throw Error(Outcome::kRefused, "the other end has another key",
                  "Give both ends copies of one --key-file.", ErrorId::kBadKey);
    }
  }

  const Security& tls;
  Duration timeout;
  Tick tick;
  Clock::time_point waiting_since;
  asio::io_context io{1};
  Tcp::socket socket{io};
  std::unique_ptr<ByteStream> secured;
  std::vector<std::byte> big_body;
};

Channel::Channel(const Security& security, Duration timeout, Tick tick)
    : link_(std::make_unique<Link>(security, timeout, std::move(tick))) {}

Channel::~Channel() = default;

bool Channel::has_read_key() const { return link_->stream().has_read_key(); }

Clock::time_point Channel::waiting_since() const { return link_->waiting_since; }

bool Channel::has_input() const {
  return link_->stream().has_read_ahead() || wait_readable(descriptor(), Duration(0));
}

int Channel::descriptor() const { return link_->socket.native_handle(); }

void Channel::set_timeout(Duration timeout) { link_->timeout = timeout; }

void Channel::connect(const PeerAddress& address) {
  std::error_code error;
  const auto endpoints = Tcp::resolver(link_->io).resolve(
      address.host, std::to_string(address.port), Tcp::resolver::numeric_service, error);
  if (error) throw LinkError(error.message());
  link_->await([&](auto handler) { asio::async_connect(link_->socket, endpoints, handler); });
  link_->shake_hands(TlsContext::Role::kClient);
}

void Channel::accept(UniqueFd socket) {
  std::error_code error;
  link_->socket.assign(Tcp::v6(), socket.get(), error);  // the family matters only for addresses
  if (error) throw LinkError(error.message());
  socket.release();
  link_->shake_hands(TlsContext::Role::kServer);
}

void Channel::send(const std::string& head, Bytes body) {
  const FrameHeader header = make_frame_header(text_bytes(head), body, link_->tls.has_value());
  link_->stream().write(std::array{bytes_of(header), text_bytes(head), body});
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
  if (!link_->tls && header.content_check != content_check(text_bytes(frame.head), frame.body)) {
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
                "Give an address of this host, and a port that is free.", ErrorId::kAddressInUse);
  }
}

Acceptor::~Acceptor() = default;

PeerAddress Acceptor::address() const {
  const Tcp::endpoint endpoint = socket_->acceptor.local_endpoint();
  return {endpoint.address().to_string(), endpoint.port()};
}

int Acceptor::descriptor() const { return socket_->acceptor.native_handle(); }

std::optional<Acceptor::Incoming> Acceptor::accept(Duration timeout) {
  if (!wait_readable(descriptor(), timeout)) return std::nullopt;
  std::error_code error;
  Tcp::endpoint from;
  Tcp::socket socket = socket_->acceptor.accept(from, error);
  if (!error) return Incoming{UniqueFd(socket.release(error)), from.address().to_string()};
  std::this_thread::sleep_for(kPollInterval);  // out of descriptors, perhaps
  return std::nullopt;
}

}  // namespace ckpt
