#pragma once

#include <atomic>

#include "core/base/error.h"

namespace ckpt {

/// Tells a wait that its command has been asked to give up. It is cheap to copy, and any thread may
/// use it. A default one is never requested, which suits a wait that must run to its end.
class Cancellation {
 public:
  /// Counts requests. It must outlive its tokens.
  class Source {
   public:
    /// Safe in a signal handler.
    void request() noexcept { ++requests_; }
    Cancellation token() { return {this, 0}; }

   private:
    friend Cancellation;
    std::atomic<unsigned> requests_ = 0;
  };

  Cancellation() = default;

  bool is_requested() const { return source_ != nullptr && source_->requests_ > ignored_; }
  void throw_if_requested() const {
    if (is_requested())
      throw Error(Outcome::kUndone, "interrupted", "Run the command again.", ErrorId::kInterrupted);
  }

  /// Asks the whole command to give up, as an interruption would.
  void request() const {
    if (source_ != nullptr) source_->request();
  }

  /// A token that heeds only later requests, for the work that an earlier one has caused.
  Cancellation renewed() const {
    return {source_, source_ != nullptr ? source_->requests_.load() : 0};
  }

 private:
  Cancellation(Source* source, unsigned ignored) : source_(source), ignored_(ignored) {}

  Source* source_ = nullptr;
  unsigned ignored_ = 0;
};

}  // namespace ckpt
