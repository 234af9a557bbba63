#pragma once

#include <condition_variable>
#include <deque>
#include <thread>

#include "core/pipeline/monitor.h"
#include "transport/tcp/channel.h"

namespace ckpt {

/// Carries requests to one server over several connections, each with one request under way. When a
/// link breaks it connects again and repeats the request, which every verb allows. Any thread may
/// use it; callers bound the number of requests, and see them all end before they destroy it.
class Client {
 public:
  struct Options {
    PeerAddress address;
    unsigned connections = 1;
    /// How long it goes on trying once the link has broken.
    Duration deadline{};
  };

  enum class Resolve {
    kUsual,   ///< Gives up at an interruption, and soon if the server has never answered.
    kOnce,    ///< One short try, come what may.
    kDogged,  ///< At least one short try, and more until the deadline or an interruption.
  };

  struct Call {
    Request request;
    Bytes body;
    MutableBytes into;  ///< Takes the reply's body, which must be of just that size.
    Resolve resolve = Resolve::kUsual;
  };

  struct Answer {
    Reply reply;
    std::vector<std::byte> body;  ///< Unless the call had somewhere for it.
  };

  /// Runs once, on a connection's thread, and must not throw.
  using Done = std::function<void(Answer, std::exception_ptr)>;

  Client(Options options, Monitor& monitor);
  ~Client();

  /// The call's buffers must stay valid until `done` runs.
  void submit(Call call, Done done);
  /// Waits for the answer. Throws the server's error, or a lost link's.
  Answer call(Call call);

 private:
  struct Attempt {
    Resolve resolve = Resolve::kUsual;
    Clock::time_point start;
  };

  void serve_queue();
  Answer carry(std::optional<Channel>& channel, const Call& call, Attempt& current);
  void throw_if_hopeless(const Attempt& attempt);
  Answer exchange(Channel& channel, const Call& call);
  Error at_peer(const Error& error) const;

  const Options options_;
  Monitor& monitor_;
  const Security security_;
  std::atomic<bool> has_answered_ = false;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::optional<Error> lost_;
  std::deque<std::pair<Call, Done>> queue_;
  unsigned idle_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace ckpt
