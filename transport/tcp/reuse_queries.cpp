#include "transport/tcp/reuse_queries.h"

#include "core/base/log.h"

namespace ckpt {

ReuseQueries::ReuseQueries(Client& client, std::string upload_id, unsigned in_flight_max,
                           const Notary* notary)
    : client_(client),
      upload_id_(std::move(upload_id)),
      in_flight_max_(in_flight_max),
      notary_(notary) {}

// The client heeds the cancellation, by failing the requests under way.
template <typename Condition>
void ReuseQueries::wait_until(std::unique_lock<std::mutex>& lock, Condition is_over) {
  WaitNotice notice(client_.waiting_for(Verb::kReuse));
  while (!answered_.wait_for(lock, kPollInterval, is_over)) notice.tick(queued_.size());
}

void ReuseQueries::ask(Hash hash, std::uint32_t length) {
  const std::lock_guard lock(mutex_);
  if (!queries_.try_emplace({hash, length}).second) return;
  queued_.emplace_back(hash, length);
  send_queued();
}

std::optional<RecordLocation> ReuseQueries::answer(Hash hash, std::uint32_t length) {
  std::unique_lock lock(mutex_);
  const Query& query = queries_[{hash, length}];
  send({hash, length});
  wait_until(lock, [&] { return query.answer || failure_; });
  if (failure_) throw Error(*failure_);
  return query.answer && query.answer->bytes > 0 ? query.answer : std::nullopt;
}

void ReuseQueries::wait() {
  std::unique_lock lock(mutex_);
  wait_until(lock, [this] { return in_flight_ == 0; });
  if (failure_) throw Error(*failure_);
}

void ReuseQueries::stop() {
  std::unique_lock lock(mutex_);
  queued_.clear();
  wait_until(lock, [this] { return in_flight_ == 0; });
}

RecordLocation ReuseQueries::accepted(const Key& key, Client::Answer offer) const {
  const RecordLocation location = offer.reply.location;
  if (notary_ == nullptr) return location;
  if (offer.body.empty()) return {};
  if (offer.body.size() == location.bytes &&
      notary_->vouches_for(offer.body, key.first, key.second))
    return location;
  log::note("a snapshot on the server is damaged; what cannot be reused from it is stored anew");
  return {};
}

void ReuseQueries::send_queued() {
  for (; !queued_.empty() && in_flight_ < in_flight_max_; queued_.pop_front())
    send(queued_.front());
}

void ReuseQueries::send(const Key& key) {
  Query& query = queries_.at(key);
  if (failure_ || std::exchange(query.is_sent, true)) return;
  client_.submit({{.verb = Verb::kReuse,
                   .id = upload_id_,
                   .hash = key.first,
                   .length = key.second,
                   .with_record = notary_ != nullptr}},
                 [this, key, &query](Client::Answer received, const std::exception_ptr& failure) {
                   const RecordLocation location = accepted(key, std::move(received));
                   const std::lock_guard lock(mutex_);
                   if (!failure) query.answer = location;
                   if (failure && !failure_) failure_ = copy_of_error(failure);
                   --in_flight_;
                   send_queued();
                   answered_.notify_all();
                 });
  ++in_flight_;
}

}  // namespace ckpt
