#include "core/pipeline/compression_governor.h"

#include <utility>

namespace ckpt {
namespace {

// With this much waiting at the sink, it stays busy for as long as a chunk takes to compress.
constexpr std::uint64_t kBacklogBytes = 12 * kMiB;
// A snapshot is written to be read, and every byte saved shortens the restore too. For a save and a
// restore together, bf16 breaks even when the codec has half of the sink's rate. A sink with a
// short queue looks slower than it is, so this asks for more.
constexpr double kShareOfSink = 0.75;
constexpr double kMemory = 0.995;

}  // namespace

void CompressionGovernor::Rate::add(std::uint64_t more_bytes, Clock::duration more_time) {
  bytes = bytes * kMemory + static_cast<double>(more_bytes);
  seconds = seconds * kMemory + std::chrono::duration<double>(more_time).count();
}

bool CompressionGovernor::should_compress(bool chunks_are_waiting) const {
  const std::lock_guard lock(mutex_);
  const bool keeps_up =
      threads_ * codec_.bytes * sink_.seconds >= kShareOfSink * sink_.bytes * codec_.seconds;
  // Otherwise compressing is still free while the sink has a backlog, or a core has nothing to do.
  return keeps_up || backlog_ >= kBacklogBytes || !chunks_are_waiting;
}

void CompressionGovernor::on_compressed(std::uint64_t record_bytes, Clock::duration took) {
  const std::lock_guard lock(mutex_);
  codec_.add(record_bytes, took);
}

void CompressionGovernor::on_sent(std::uint64_t record_bytes, Clock::time_point now) {
  const std::lock_guard lock(mutex_);
  if (backlog_ == 0) sink_counted_until_ = now;
  backlog_ += record_bytes;
}

void CompressionGovernor::on_written(std::uint64_t record_bytes, Clock::time_point now) {
  const std::lock_guard lock(mutex_);
  backlog_ -= record_bytes;
  sink_.add(record_bytes, now - std::exchange(sink_counted_until_, now));
}

}  // namespace ckpt
