#pragma once

#include <functional>
#include <future>

#include "transport/tcp/channel.h"

namespace ckpt {

/// Answers HTTP requests for /metrics, on a thread of its own, for as long as it lives.
class MetricsEndpoint {
 public:
  /// Refuses an address that cannot be had. `text` gives the metrics.
  MetricsEndpoint(const PeerAddress& address, std::function<std::string()> text);
  ~MetricsEndpoint() { is_stopping_ = true; }

  PeerAddress address() const { return acceptor_.address(); }

 private:
  void serve();
  void answer(UniqueFd socket) const;

  Acceptor acceptor_;
  const std::function<std::string()> text_;
  std::atomic<bool> is_stopping_ = false;
  std::future<void> thread_;
};

}  // namespace ckpt
