#pragma once

#include <functional>

#include "core/base/cancellation.h"
#include "core/base/metrics.h"
#include "core/os/lock_file.h"
#include "core/policy/arbiter/arbiter.h"

namespace ckpt {

/// An Arbiter behind a socket.
class ArbiterServer {
 public:
  enum class Scope {
    kHost,  ///< For every user, until it is cancelled.
    kUser,  ///< For its own. It also ends once it has no jobs, or the host has an arbiter.
  };
  /// Applies a change to the metrics, wherever they are kept.
  using Count = std::function<void(const std::function<void(Metrics&)>&)>;

  /// Refuses if another is at `socket`.
  ArbiterServer(const Path& socket, Scope scope, Count count);
  ArbiterServer(const ArbiterServer&) = delete;
  ArbiterServer& operator=(const ArbiterServer&) = delete;
  ~ArbiterServer();

  void run(const Cancellation& cancellation);

 private:
  struct Client {
    std::shared_ptr<TenantLink> link;
    bool is_admitted = false;
    bool has_question = false;
    std::uint64_t wakes = 0;  ///< These two as far as they have been counted.
    std::uint64_t wake_ns = 0;
  };

  void accept_clients();
  void listen_to(Client& client);
  void answer_questions();
  void list_for(const TenantLink& asker) const;
  void count_wakes(Client& client);
  void flush_counts();
  bool is_needed();

  const Path socket_;
  const Scope scope_;
  const Count count_;
  const LockFile lock_;
  UniqueFd listener_;
  Arbiter arbiter_{Clock::now()};
  std::vector<Client> clients_;
  std::vector<ProcessId> expected_;
  std::vector<std::pair<uid_t, double>> uncounted_wakes_;
  Clock::time_point last_needed_ = Clock::now();
  Clock::time_point next_look_;
  Clock::time_point next_reassurance_;
};

}  // namespace ckpt
