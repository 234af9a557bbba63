#include "transport/tcp/client.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/base/log.h"
#include "core/pipeline/task_group.h"

namespace ckpt {

namespace {

// A working server says so several times a second.
constexpr Duration kSilenceMax = std::chrono::seconds(10);
constexpr Duration kSilenceMaxOnce = std::chrono::seconds(3);
constexpr Duration kSilenceMin = std::chrono::seconds(1);
constexpr Duration kShortTry = std::chrono::seconds(5);
constexpr Duration kFirstPausesMax(80);
constexpr Duration kPauseMax(500);

// A paused job may be waiting for these.
bool is_part_of_upload(Verb verb) {
  return verb == Verb::kReuse || verb == Verb::kPut || verb == Verb::kPutIndex ||
         verb == Verb::kCommit;
}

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
  if (queued() >= idle_ && threads_.size() < options_.connections) {
    try {
      threads_.emplace_back([this] { serve_queue(); });
    } catch (const std::system_error&) {
      if (threads_.empty()) throw;  // one connection will do
    }
  }
  ++monitor_.gauges().storage_requests;
  const bool is_bulk = call.request.verb == Verb::kPut || call.request.verb == Verb::kGet;
  (is_bulk ? bulk_requests_ : small_requests_).emplace_back(std::move(call), std::move(done));
  wake_.notify_one();
}

Client::Answer Client::call(Call call) {
  Answer answer;
  std::optional<Error> error;
  TaskGroup request;
  request.start();
  WaitNotice notice(waiting_for(call.request.verb));
  submit(std::move(call), [&](Answer received, const std::exception_ptr& failure) {
    answer = std::move(received);
    if (failure) error = copy_of_error(failure);
    request.finish();
  });
  while (!request.wait_briefly()) notice.tick();
  if (error) throw Error(*error);
  return answer;
}

bool Client::is_lost() {
  const std::lock_guard lock(mutex_);
  return lost_.has_value();
}

std::string Client::waiting_for(Verb verb) const {
  return fmt::format("{} to answer \"{}\"", options_.address.name(), to_string(verb));
}

void Client::serve_queue() {
  std::optional<Channel> channel;
  Attempt current;
  for (;;) {
    std::unique_lock lock(mutex_);
    ++idle_;
    wake_.wait(lock, [&] { return stopping_ || queued() > 0; });
    --idle_;
    if (queued() == 0) return;
    auto& queue = small_requests_.empty() ? bulk_requests_ : small_requests_;
    const auto [call, done] = std::move(queue.front());
    queue.pop_front();
    lock.unlock();

    Answer answer;
    const auto failure =
        thrown_by([&, &call = call] { answer = send_with_retries(channel, call, current); });
    if (failure) channel.reset();
    --monitor_.gauges().storage_requests;
    done(std::move(answer), failure);
  }
}

// A server that is stuck on its disk still says that it is at work.
void Client::throw_if_stuck(Verb verb, Clock::time_point sent_at) {
  const Clock::duration idle = Clock::now() - std::max(sent_at, answered_at_.load());
  if (!is_part_of_upload(verb) || idle <= std::max(options_.deadline, kSilenceMin)) return;
  const std::lock_guard lock(mutex_);
  throw Error(
      lost_.emplace(Outcome::kUndone, options_.address.name() + " does not finish the request",
                    "See that server's log and disk. If it is only slow, raise --peer-timeout.",
                    ErrorId::kPeerUnreachable));
}

void Client::throw_if_abandoned(const Attempt& attempt) {
  if (attempt.retry == RetryPolicy::kUsual) {
    options_.cancellation.throw_if_requested();
    const std::lock_guard lock(mutex_);
    if (lost_) throw Error(*lost_);
    return;
  }
  const bool goes_on =
      attempt.retry == RetryPolicy::kUntilDeadline && !options_.cancellation.is_requested();
  if (Clock::now() - attempt.start <= kShortTry + (goes_on ? options_.deadline : Duration(0)))
    return;
  throw Error(Outcome::kUndone, options_.address.name() + " does not finish the request",
              "See that server's log and disk.", ErrorId::kPeerUnreachable);
}

Client::Answer Client::send_with_retries(std::optional<Channel>& channel, const Call& call,
                                         Attempt& current) {
  current = {call.retry, Clock::now()};
  // A channel outlives this call, and `current` is then the next one's.
  const Channel::Tick tick = [this, &current] { throw_if_abandoned(current); };

  Duration silence = std::clamp(options_.deadline, kSilenceMin,
                                call.retry == RetryPolicy::kOnce ? kSilenceMaxOnce : kSilenceMax);
  std::optional<Clock::time_point> broke_at;
  for (Duration pause(10);; pause = std::min(2 * pause, kPauseMax)) {
    tick();
    const bool is_fresh = !channel;
    const Clock::time_point tried_at = Clock::now();
    try {
      if (is_fresh) channel.emplace(security_, silence, tick).connect(options_.address);
      channel->set_timeout(silence);
      has_answered_ = true;
      return exchange(*channel, call);
    } catch (const Error& error) {
      tick();
      throw at_peer(error);
    } catch (const LinkError& error) {
      const Clock::time_point moved_at =
          channel ? std::max(tried_at, channel->waiting_since()) : tried_at;
      channel.reset();
      // The server closes connections that have been idle.
      if (!is_fresh && Clock::now() - moved_at < silence) continue;
      // A crowded server may hang up on a handshake.
      const bool never_reached =
          call.retry == RetryPolicy::kUsual && !has_answered_ &&
          (pause > kFirstPausesMax || Clock::now() - current.start > silence);
      if (!broke_at) broke_at = moved_at;
      if (never_reached || call.retry == RetryPolicy::kOnce ||
          options_.cancellation.is_requested() || Clock::now() - *broke_at >= options_.deadline) {
        const std::lock_guard lock(mutex_);
        throw Error(lost_.emplace(
            !has_answered_ ? Outcome::kRefused : Outcome::kUndone,
            fmt::format("cannot reach {}: {}", options_.address.name(), error.what()),
            "Check the network, and that `ckpt serve` runs there. --peer-timeout sets how long a "
            "broken link is tried again.",
            ErrorId::kPeerUnreachable));
      }
      if (has_answered_)
        log::note(fmt::format("the link to {} broke; trying again", options_.address.name()));
      log::detail(error.what());
    }
    const auto time_left = [&] {
      return std::max(kPollInterval,
                      std::chrono::ceil<Duration>(*broke_at + options_.deadline - Clock::now()));
    };
    pause_before_retry(std::min(pause, time_left()));
    silence = std::min(silence, time_left());
  }
}

// A cancellation only ends the pause: whether another try follows depends on the call.
void Client::pause_before_retry(Duration pause) const {
  const Clock::time_point end = Clock::now() + pause;
  while (Clock::now() < end && !options_.cancellation.is_requested())
    std::this_thread::sleep_for(kPollInterval);
}

Client::Answer Client::exchange(Channel& channel, const Call& call) {
  const Clock::time_point start = Clock::now();
  const std::string head = to_head(call.request);
  channel.send(head, call.body);
  monitor_.gauges().sent_bytes += sizeof(FrameHeader) + head.size() + call.body.size();
  Frame frame;
  const Clock::time_point sent_at = Clock::now();
  while ((frame = channel.receive(call.into)).head.empty())
    throw_if_stuck(call.request.verb, sent_at);
  answered_at_ = Clock::now();
  std::optional<Reply> reply = parse_reply(frame.head);
  if (!reply) throw LinkError("the server's answer is malformed");
  if (reply->outcome != 0) {
    // Whatever it means for a job there, the job here is as it was.
    const auto outcome = static_cast<Outcome>(reply->outcome);
    const bool stands = outcome == Outcome::kRefused || outcome == Outcome::kDamaged;
    throw Error(stands ? outcome : Outcome::kUndone, reply->message, reply->remedy,
                reply->error_id);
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
          error.remedy(), error.id()};
}

Error copy_of_error(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (...) {
    const Error cause = current_error();
    return {cause.outcome(), cause.what(), cause.remedy(), cause.id()};
  }
}

}  // namespace ckpt
