// The thread that takes one ckpt's commands, from ckpt_tracker_connect until its socket closes.
// Its ring and other resources end with it, so a ckpt that dies leaves only a closed gate.

#include <poll.h>
#include <pthread.h>

#include <csignal>
#include <cstdlib>
#include <memory>

#include "core/tracker/message.h"
#include "core/tracker/session/commands.h"

namespace ckpt::tracker {
namespace {

// How long ckpt has to take its end of the socket. After that it is presumed dead.
constexpr int kHelloPatienceMs = 10'000;

struct Sockets {
  Descriptor ours;
  Descriptor theirs;
};

// A job that ends while a save still reads its old memory would lose the snapshot.
void finish_save_at_exit() { tracker().wait_for_shadows(); }

void take_commands(int socket) {
  // Handlers run in reverse order, so this one comes before the CUDA runtime's.
  static constinit bool has_exit_handler = false;
  if (!std::exchange(has_exit_handler, true)) static_cast<void>(std::atexit(finish_save_at_exit));
  adopt_this_thread();
  Commands commands(tracker(), socket);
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
    if (!send_message(socket, reply, numbers_of(exchange.to_send))) return;
  }
}

void* serve(void* argument) {
  const std::unique_ptr<Sockets> sockets(static_cast<Sockets*>(argument));
  pollfd hello{sockets->ours.get(), POLLIN, 0};
  if (::poll(&hello, 1, kHelloPatienceMs) == 0) return nullptr;
  sockets->theirs.close();
  const std::lock_guard alone(tracker().session_mutex);
  tracker().status.is_busy = 1;
  take_commands(sockets->ours.get());
  tracker().status.is_busy = 0;
  return nullptr;
}

int connect() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) return -errno;
  auto* sockets = new Sockets{Descriptor(ends[0]), Descriptor(ends[1])};
  sigset_t all;
  sigfillset(&all);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setsigmask_np(&attributes, &all);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  pthread_t thread{};
  const int error_number = pthread_create(&thread, &attributes, serve, sockets);
  pthread_attr_destroy(&attributes);
  if (error_number == 0) return ends[1];
  delete sockets;
  return -error_number;
}

}  // namespace

extern "C" [[gnu::visibility("default")]] void ckpt_tracker_connect(std::int32_t* socket) {
  const int saved_errno = errno;
  *socket = connect();
  errno = saved_errno;
}

}  // namespace ckpt::tracker
