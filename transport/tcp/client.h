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
    /// How long it goes on trying once nothing moves.
    Duration deadline{};
    Cancellation cancellation;
  };

  enum class RetryPolicy {
    kUsual,          ///< Gives up at a cancellation, and soon if the server has never answered.
    kOnce,           ///< One short try, come what may.
    kUntilDeadline,  ///< At least one short try, and more until the deadline or a cancellation.
  };

  struct Call {
    Request request;
    Bytes body;
    MutableBytes into;  ///< Takes the reply's body, which must be of just that size.
    RetryPolicy retry = RetryPolicy::kUsual;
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
  /// Whether it has given up on the server.
  bool is_lost();
  /// What a WaitNotice calls the wait for an answer.
  std::string waiting_for(Verb verb) const;

 private:
  struct Attempt {
    RetryPolicy retry = RetryPolicy::kUsual;
    Clock::time_point start;
  };

  std::size_t queued() const { return small_requests_.size() + bulk_requests_.size(); }
  void serve_queue();
  void pause_before_retry(Duration pause) const;
  Answer send_with_retries(std::optional<Channel>& channel, const Call& call, Attempt& current);
  void throw_if_abandoned(const Attempt& attempt);
  Answer exchange(Channel& channel, const Call& call);
  void throw_if_stuck(Verb verb, Clock::time_point sent_at);
  Error at_peer(const Error& error) const;

  const Options options_;
  Monitor& monitor_;
  const Security security_;
  std::atomic<bool> has_answered_ = false;
  std::atomic<Clock::time_point> answered_at_ = Clock::time_point();
  std::mutex mutex_;
  std::condition_variable wake_;
  std::optional<Error> lost_;
  // Someone waits for the answer to a small request, which should not sit behind the records.
  std::deque<std::pair<Call, Done>> small_requests_;
  std::deque<std::pair<Call, Done>> bulk_requests_;
  unsigned idle_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

/// The error of a failed request. It shares nothing with the connection's thread, which
/// ThreadSanitizer could not follow.
Error copy_of_error(const std::exception_ptr& failure);

}  // namespace ckpt
