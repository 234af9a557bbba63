#include "transport/tcp/metrics_endpoint.h"

#include <fcntl.h>
#include <fmt/core.h>

#include <asio/io_context.hpp>
#include <asio/posix/stream_descriptor.hpp>
#include <asio/read_until.hpp>
#include <asio/write.hpp>
#include <list>

#include "core/base/log.h"

namespace ckpt {
namespace {

// Nobody needs a key to ask, so each gets little.
constexpr std::size_t kClientsMax = 16;
constexpr std::size_t kRequestBytesMax = 16 * kKiB;
constexpr std::chrono::seconds kPatience(3);

std::string response(const char* status, const std::string& body) {
  return fmt::format(
      "HTTP/1.1 {}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
      "Content-Length: {}\r\nConnection: close\r\n\r\n{}",
      status, body.size(), body);
}

}  // namespace

MetricsEndpoint::MetricsEndpoint(const PeerAddress& address, std::function<std::string()> text)
    : acceptor_(address),
      text_(std::move(text)),
      thread_(std::async(std::launch::async, &MetricsEndpoint::serve, this)) {}

void MetricsEndpoint::serve() {
  std::list<std::future<void>> clients;
  while (!is_stopping_) {
    std::optional<Acceptor::Incoming> incoming = acceptor_.accept(10 * kPollInterval);
    clients.remove_if([](const std::future<void>& client) { return is_ready(client); });
    if (!incoming || clients.size() == kClientsMax) continue;
    try {
      clients.push_back(std::async(std::launch::async, &MetricsEndpoint::answer, this,
                                   std::move(incoming->socket)));
    } catch (const std::system_error& error) {
      log::detail(error.what());
    }
  }
}

void MetricsEndpoint::answer(UniqueFd socket) const {
  asio::io_context io(1);
  asio::posix::stream_descriptor stream(io, socket.get());
  ::fcntl(socket.get(), F_SETFD, FD_CLOEXEC);
  socket.release();
  std::string text;
  asio::async_read_until(
      stream, asio::dynamic_buffer(text, kRequestBytesMax), "\r\n\r\n",
      [&](const std::error_code& error, std::size_t /*size*/) {
        if (error) return;
        const bool is_wanted =
            text.starts_with("GET /metrics ") || text.starts_with("GET /metrics?");
        text =
            is_wanted ? response("200 OK", text_()) : response("404 Not Found", "See /metrics\n");
        asio::async_write(stream, asio::buffer(text),
                          [](const std::error_code& /*error*/, std::size_t /*size*/) {});
      });
  io.run_for(kPatience);
}

}  // namespace ckpt
