#pragma once

#include <map>

#include "transport/tcp/client.h"

namespace ckpt {

/// The `reuse` requests of one upload. Each content is asked for once, and several are under way at
/// a time. Any thread may use it.
class ReuseQueries {
 public:
  /// With a `notary`, it fetches each record that the server offers, and takes only authentic ones.
  ReuseQueries(Client& client, std::string upload_id, unsigned in_flight_max, const Notary* notary);
  ~ReuseQueries() { stop(); }

  /// Queues the request, and does not wait.
  void ask(Hash hash, std::uint32_t length);
  /// Waits for the answer, asking out of turn if need be. Throws if any request has failed.
  std::optional<RecordLocation> answer(Hash hash, std::uint32_t length);
  /// Waits for all that were asked. Throws if any has failed.
  void wait();
  /// Drops the requests that have not been sent, and waits for the others.
  void stop();

 private:
  using Key = std::pair<Hash, std::uint32_t>;

  struct Query {
    bool is_sent = false;
    std::optional<RecordLocation> answer;  // of no bytes if the server lacks the content
  };

  RecordLocation accepted(const Key& key, Client::Answer offer) const;
  // These three need the mutex held.
  void send(const Key& key);
  void send_queued();
  template <typename Condition>
  void wait_until(std::unique_lock<std::mutex>& lock, Condition is_over);

  Client& client_;
  const std::string upload_id_;
  const unsigned in_flight_max_;
  const Notary* const notary_;
  std::mutex mutex_;
  std::condition_variable answered_;
  std::map<Key, Query> queries_;
  std::deque<Key> queued_;
  unsigned in_flight_ = 0;
  std::optional<Error> failure_;
};

}  // namespace ckpt
