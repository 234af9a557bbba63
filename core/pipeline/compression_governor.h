#pragma once

#include <mutex>

#include "core/base/bytes.h"
#include "core/base/units.h"

namespace ckpt {

/// Decides, chunk by chunk, whether compressing makes a save and its restore faster, by watching
/// whether the sink waits for the codec or the codec for the sink. Any thread may use it.
class CompressionGovernor {
 public:
  explicit CompressionGovernor(unsigned threads) : threads_(threads) {}

  bool should_compress(bool chunks_are_waiting) const;

  void on_compressed(std::uint64_t record_bytes, Clock::duration took);
  void on_sent(std::uint64_t record_bytes, Clock::time_point now);
  void on_written(std::uint64_t record_bytes, Clock::time_point now);

 private:
  /// Bytes per second, with the recent past counting most.
  struct Rate {
    void add(std::uint64_t more_bytes, Clock::duration more_time);

    double bytes = 0;
    double seconds = 0;
  };

  const unsigned threads_;
  mutable std::mutex mutex_;
  Rate codec_;  // of records, per thread
  Rate sink_;   // while it has work
  std::uint64_t backlog_ = 0;
  Clock::time_point sink_counted_until_;
};

}  // namespace ckpt
