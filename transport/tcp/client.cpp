#include "transport/tcp/client.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/base/log.h"

namespace ckpt {

namespace {

// A working server says so several times a second.
constexpr Duration kSilenceMax = std::chrono::seconds(10);
constexpr Duration kSilenceMaxOnce = std::chrono::seconds(3);
constexpr Duration kShortTry = std::chrono::seconds(5);
constexpr Duration kFirstPausesMax(80);
constexpr Duration kPauseMax(500);

}  // namespace

Client::Client(Options options, Monitor& monitor)
    : options_(std::move(options)),
      monitor_(monitor),
      security_(key_in(options_.address.key_file)) {}

Client::~Client() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  lock.unlock();
  wake_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Client::submit(Call call, Done done) {
  const std::lock_guard lock(mutex_);
  ++monitor_.gauges().storage_requests;
  // A worker waits for the answer to a small question, which should not sit behind the records.
  const bool is_bulk = call.request.verb == Verb::kPut || call.request.verb == Verb::kGet;
  queue_.emplace(is_bulk ? queue_.end() : queue_.begin(), std::move(call), std::move(done));
  if (queue_.size() > idle_ && threads_.size() < options_.connections) {
    threads_.emplace_back([this] { serve_queue(); });
  }
  wake_.notify_one();
}

Client::Answer Client::call(Call call) {
  Answer answer;
  std::optional<Error> error;
  TaskGroup request;
  request.start();
  WaitNotice notice(
      fmt::format("{} to answer \"{}\"", options_.address.name(), to_string(call.request.verb)));
  submit(std::move(call), [&](Answer received, const std::exception_ptr& failure) {
    answer = std::move(received);
    try {
      if (failure) std::rethrow_exception(failure);
    } catch (...) {
      // Shares nothing with the connection's thread, which ThreadSanitizer could not follow.
      const Error cause = current_error();
      error.emplace(cause.outcome(), cause.what(), cause.remedy());
    }
    request.finish();
  });
  while (!request.wait_briefly()) notice.tick();
  if (error) throw Error(*error);
  return answer;
}

void Client::serve_queue() {
  std::optional<Channel> channel;
  Attempt current;
  for (;;) {
    std::unique_lock lock(mutex_);
    ++idle_;
    wake_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    --idle_;
    if (queue_.empty()) return;
    const auto [call, done] = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();

    Answer answer;
    std::exception_ptr failure;
    try {
      answer = carry(channel, call, current);
    } catch (...) {
      channel.reset();
      failure = std::current_exception();
    }
    --monitor_.gauges().storage_requests;
    done(std::move(answer), failure);
  }
}

// A server that is stuck on its disk still says that it is at work, and a paused job may be
// waiting.
void Client::throw_if_hopeless(const Attempt& attempt) {
  if (attempt.resolve == Resolve::kUsual) {
    throw_if_interrupted();
    const std::lock_guard lock(mutex_);
    if (lost_) throw Error(*lost_);
    return;
  }
  const bool goes_on = attempt.resolve == Resolve::kDogged && !was_interrupted();
  if (Clock::now() - attempt.start <= kShortTry + (goes_on ? options_.deadline : Duration(0)))
    return;
  throw Error(Outcome::kUndone, options_.address.name() + " does not finish the request",
              "See that server's log and disk.");
}

Client::Answer Client::carry(std::optional<Channel>& channel, const Call& call, Attempt& current) {
  current = {call.resolve, Clock::now()};
  // A channel outlives this call, and `current` is then the next one's.
  const Channel::Tick tick = [this, &current] { throw_if_hopeless(current); };

  const Duration silence =
      std::clamp(options_.deadline, Duration(1000),
                 call.resolve == Resolve::kOnce ? kSilenceMaxOnce : kSilenceMax);
  std::optional<Clock::time_point> broke_at;
  for (Duration pause(10);; pause = std::min(2 * pause, kPauseMax)) {
    tick();
    const bool is_fresh = !channel;
    try {
      if (is_fresh) channel.emplace(security_, silence, tick).connect(options_.address);
      channel->set_patience(silence);
      has_answered_ = true;
      return exchange(*channel, call);
    } catch (const Error& error) {
      tick();
      throw at_peer(error);
    } catch (const LinkError& error) {
      channel.reset();
      // The server closes connections that have been idle.
      if (!is_fresh) continue;
      // A crowded server may hang up on a handshake.
      const bool never_reached =
          call.resolve == Resolve::kUsual && !has_answered_ &&
          (pause > kFirstPausesMax || Clock::now() - current.start > silence);
      if (!broke_at) broke_at = Clock::now();
      if (never_reached || call.resolve == Resolve::kOnce || was_interrupted() ||
          Clock::now() - *broke_at >= options_.deadline) {
        const std::lock_guard lock(mutex_);
        throw Error(lost_.emplace(
            !has_answered_ ? Outcome::kRefused : Outcome::kUndone,
            fmt::format("cannot reach {}: {}", options_.address.name(), error.what()),
            "Check the network, and that `ckpt serve` runs there. --peer-timeout sets how long a "
            "broken link is tried again."));
      }
      if (has_answered_)
        log::note(fmt::format("the link to {} broke; trying again", options_.address.name()));
      log::detail(error.what());
    }
    std::this_thread::sleep_for(pause);
  }
}

Client::Answer Client::exchange(Channel& channel, const Call& call) {
  const Clock::time_point start = Clock::now();
  const std::string head = to_head(call.request);
  channel.send(head, call.body);
  monitor_.gauges().sent_bytes += sizeof(FrameHeader) + head.size() + call.body.size();
  Frame frame;
  while ((frame = channel.receive(call.into)).head.empty()) {
  }
  std::optional<Reply> reply = parse_reply(frame.head);
  if (!reply) throw LinkError("the server's answer is malformed");
  if (reply->outcome != 0) {
    // Whatever it means for a job there, the job here is as it was.
    const auto outcome = static_cast<Outcome>(reply->outcome);
    const bool stands = outcome == Outcome::kRefused || outcome == Outcome::kDamaged;
    throw Error(stands ? outcome : Outcome::kUndone, reply->message, reply->remedy);
  }
  for (Blocker& blocker : reply->blockers)
    blocker.message = options_.address.name() + ": " + blocker.message;
  const std::size_t moved = call.body.size() + frame.body.size();
  monitor_.gauges().stored_bytes += moved;
  monitor_.trace().request(Stage::kStorage, to_string(call.request.verb), start, moved);
  if (call.into.empty()) return {std::move(*reply), {frame.body.begin(), frame.body.end()}};
  if (frame.body.size() != call.into.size())
    throw LinkError("the server's answer has the wrong size");
  return {std::move(*reply), {}};
}

Error Client::at_peer(const Error& error) const {
  return {error.outcome(), fmt::format("{}: {}", options_.address.name(), error.what()),
          error.remedy()};
}

}  // namespace ckpt
