#pragma once

#include "core/agent/protocol.h"
#include "core/agent/thread.h"

namespace ckpt::agent {

struct Copy {
  /// When a part that is all zeros need not be written.
  enum class SkipZeros { kNever, kAlways, kIfAlreadyZero };

  std::byte* to = nullptr;
  const std::byte* from = nullptr;  ///< Null to write zeros.
  std::size_t size = 0;
  bool evict_source = false;
  SkipZeros skip_zeros = SkipZeros::kNever;
  std::size_t prefetch_distance = 0;  ///< The next copy will probably read this far beyond `from`.
};

/// Shares each copy among the calling thread and some helpers. The driver leaves about 40 µs per
/// copy, so helpers spin between copies, and sleep only when the copies stop. One caller at a time.
class CopyTeam {
 public:
  static constexpr unsigned kHelpersMax = 15;

  /// Helpers start with the first copy that wants them.
  void configure(unsigned helpers, const cpu_set_t& cpus);
  void stop();

  /// Uses one helper more, or one fewer, from now on.
  void grow() { active_ += active_ < limit_ ? 1 : 0; }
  void shrink() { active_ -= active_ > 0 ? 1 : 0; }

  /// False if all of `copy` was zeros and skipped.
  bool run(const Copy& copy);

 private:
  struct alignas(64) Helper {
    enum class State : std::uint32_t { kIdle, kPosted, kTaken, kStop };

    void work();
    /// Does the posted part and returns it, unless another thread was first.
    Copy try_part();
    void prefetch(const std::byte* from, std::size_t size) const;

    std::atomic<State> state = State::kIdle;
    bool wrote = false;
    Copy part;
    Doorbell bell;
    Thread thread;
  };

  std::array<Helper, kHelpersMax> helpers_{};
  cpu_set_t cpus_{};
  unsigned limit_ = 0;
  unsigned started_ = 0;
  unsigned active_ = 0;
};

}  // namespace ckpt::agent
