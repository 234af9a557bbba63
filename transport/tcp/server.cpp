#include "transport/tcp/server.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/base/log.h"
#include "core/base/mapping.h"
#include "core/base/scope_exit.h"
#include "core/pipeline/worker_pool.h"

namespace ckpt {

namespace {

constexpr unsigned kTrustedMax = 256;
constexpr unsigned kUntrustedMax = 256;
constexpr Duration kHandshakeTime = std::chrono::seconds(5);
constexpr Duration kPromptHandshakeTime(500);
constexpr Duration kIdleTime = std::chrono::seconds(60);
// Longer than a client's pause before it sends, or its usual deadline.
constexpr Duration kUploadIdleTime = std::chrono::minutes(10);
constexpr Duration kHeartbeatInterval(250);

Security security_from(const Path& key_file, const Path& read_key_file) {
  const std::optional<Key> key = key_in(key_file);
  const std::optional<Key> read_key = key_in(read_key_file);
  if (read_key && (!key || key == read_key)) {
    throw Error(Outcome::kUsage, "--read-key-file needs --key-file, with a different key",
                "Make each with `ckpt keygen FILE`, and leave out --insecure.");
  }
  if (!key) return std::nullopt;
  return Security(std::in_place, *key, TlsContext::kRecordsPerKey, read_key);
}

}  // namespace

Server::Server(const PeerAddress& address, RequestHandler& handler, Cancellation cancellation,
               const Path& read_key_file)
    : security_(security_from(address.key_file, read_key_file)),
      acceptor_(address),
      handler_(handler),
      cancellation_(cancellation) {}

Server::~Server() {
  for (Connection& connection : connections_) connection.must_close = true;
}

void Server::run(const std::function<bool()>& maintenance) {
  Clock::time_point next_maintenance = Clock::now();
  while (!cancellation_.is_requested()) {
    std::optional<Acceptor::Incoming> incoming = acceptor_.accept(10 * kPollInterval);
    connections_.remove_if(
        [](const Connection& connection) { return is_ready(connection.thread); });
    if (Clock::now() >= next_maintenance) {
      handler_.expire_uploads(kUploadIdleTime);
      if (!maintenance()) return;
      next_maintenance = Clock::now() + std::chrono::seconds(1);
    }
    if (!incoming) continue;
    make_room();
    Connection& connection = connections_.emplace_back();
    connection.host = incoming->host;
    try {
      connection.thread = std::async(std::launch::async, &Server::serve, this, std::ref(connection),
                                     std::move(incoming->socket));
    } catch (const std::system_error& error) {
      connections_.pop_back();
      log::event(fmt::format("{} turned away: {}", incoming->host, error.what()));
    }
  }
}

// Untrusted connections have a share of their own. The oldest is closed for the next, or if
// all are new, the oldest from the host that has the most.
void Server::make_room() {
  std::vector<Connection*> untrusted;
  std::map<std::string, unsigned> by_host;
  for (Connection& connection : connections_) {
    if (connection.is_trusted || connection.must_close) continue;
    untrusted.push_back(&connection);
    ++by_host[connection.host];
  }
  if (untrusted.size() < kUntrustedMax) return;
  Connection* evicted = untrusted.front();
  if (Clock::now() - evicted->start < kPromptHandshakeTime) {
    evicted = *std::max_element(untrusted.begin(), untrusted.end(),
                                [&](const Connection* a, const Connection* b) {
                                  return by_host[a->host] < by_host[b->host];
                                });
  }
  evicted->must_close = true;
}

void Server::serve(Connection& connection, UniqueFd socket) {
  try {
    Channel channel(security_, kHandshakeTime, [&] {
      // A limit on the whole handshake, or a byte now and then would keep it open.
      const bool is_late =
          !connection.is_trusted && Clock::now() - connection.start > kHandshakeTime;
      if (is_late || connection.must_close) throw LinkError("it took too long to say who it is");
    });
    channel.accept(std::move(socket));
    connection.is_trusted = true;
    const ScopeExit leave([&] { --trusted_; });
    if (++trusted_ > kTrustedMax)
      return log::event(connection.host + " turned away: too many connections");
    channel.set_timeout(kIdleTime);
    serve_requests(channel, connection.host);
  } catch (const std::exception& error) {
    if (connection.is_trusted)
      return log::detail(fmt::format("{} left: {}", connection.host, error.what()));
    log::event(fmt::format("{} turned away: {}", connection.host, error.what()));
  }
}

void Server::serve_requests(Channel& channel, const std::string& host) {
  const Mapping buffer = Mapping::anonymous(kRecordBytesMax);
  RequestHandler::Caller caller{
      .host = host, .buffer = buffer.bytes(), .may_only_read = channel.has_read_key()};
  // Requests run beside this thread, which meanwhile tells the client that they do.
  WorkerPool worker(1);
  while (!cancellation_.is_requested()) {
    const Frame frame = channel.receive(caller.buffer);
    const std::optional<Request> request = parse_request(frame.head);
    if (!request) {
      channel.send(to_head(Reply{static_cast<std::uint32_t>(Outcome::kRefused),
                                 "the server does not understand the request",
                                 "Use the same release of ckpt at both ends."}),
                   {});
      continue;
    }
    const auto task = std::make_shared<std::packaged_task<RequestHandler::Response()>>(
        [&] { return handler_.handle(caller, *request, frame.body); });
    const std::shared_future<RequestHandler::Response> response = task->get_future();
    worker.post([task] { (*task)(); });
    const ScopeExit settle([&] { response.wait(); });
    while (!is_ready(response, kHeartbeatInterval)) channel.send("", {});
    channel.send(to_head(response.get().reply), response.get().body);
  }
}

}  // namespace ckpt
