#include "core/tracker/session.h"

#include <poll.h>
#include <pthread.h>

#include <csignal>
#include <cstdlib>
#include <memory>

#include "core/tracker/commands.h"
#include "core/tracker/message.h"

namespace ckpt::tracker {
namespace {

// For ckpt to take its end of the socket, unless it has died.
constexpr int kHelloPatienceMs = 10'000;

using Sockets = std::array<int, 2>;  // ours, and ckpt's

constinit std::array<std::atomic<int>, 2> latest_sockets = {-1, -1};

// A job that ends while a save still reads its old memory would lose the snapshot.
void finish_save_at_exit() { tracker().wait_for_shadows(); }

void close_socket(const Sockets& sockets, std::size_t end) {
  int expected = sockets[end];
  latest_sockets[end].compare_exchange_strong(expected, -1);
  ::close(sockets[end]);
}

void take_commands(int socket) {
  // Handlers run in reverse order, so this one comes before the CUDA runtime's.
  static constinit bool has_exit_handler = false;
  if (!std::exchange(has_exit_handler, true)) static_cast<void>(std::atexit(finish_save_at_exit));
  adopt_this_thread();
  Commands commands(tracker());
  for (;;) {
    Request request;
    Commands::Exchange exchange{request};
    if (!receive_message(socket, request, exchange.received)) return;
    const Failure failure = commands.carry_out(exchange);
    exchange.received.clear();
    Reply& reply = exchange.reply;
    reply.code = failure.code;
    std::string_view(failure.call).copy(reply.call.data(), reply.call.size() - 1);
    reply.thread = ::gettid();
    std::vector<int> numbers;
    numbers.reserve(exchange.to_send.size());
    for (const Descriptor& descriptor : exchange.to_send) numbers.push_back(descriptor.get());
    if (!send_message(socket, reply, numbers)) return;
  }
}

void* serve(void* argument) {
  const auto sockets = std::bit_cast<Sockets>(argument);
  pollfd hello{sockets[0], POLLIN, 0};
  const bool has_client = ::poll(&hello, 1, kHelloPatienceMs) != 0;
  close_socket(sockets, 1);
  if (has_client) {
    const std::lock_guard alone(tracker().session_mutex);
    tracker().status.is_busy = 1;
    take_commands(sockets[0]);
    tracker().status.is_busy = 0;
  }
  close_socket(sockets, 0);
  return nullptr;
}

int connect() {
  Sockets sockets{};
  if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets.data()) != 0) return -errno;
  for (std::size_t end = 0; end < sockets.size(); ++end) latest_sockets[end] = sockets[end];
  sigset_t all;
  sigfillset(&all);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setsigmask_np(&attributes, &all);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  pthread_t thread{};
  const int error_number =
      pthread_create(&thread, &attributes, serve, std::bit_cast<void*>(sockets));
  pthread_attr_destroy(&attributes);
  if (error_number == 0) return sockets[1];
  for (std::size_t end = 0; end < sockets.size(); ++end) close_socket(sockets, end);
  return -error_number;
}

}  // namespace

void close_session_descriptors() {
  for (std::atomic<int>& socket : latest_sockets) {
    if (const int fd = socket.exchange(-1); fd >= 0) ::close(fd);
  }
}

extern "C" [[gnu::visibility("default")]] void ckpt_tracker_connect(std::int32_t* socket) {
  const int saved_errno = errno;
  *socket = connect();
  errno = saved_errno;
}

}  // namespace ckpt::tracker
