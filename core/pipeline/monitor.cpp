#include "core/pipeline/monitor.h"

#include <algorithm>
#include <utility>

#include "core/base/log.h"

namespace ckpt {
namespace {

constexpr Duration kSampleInterval(5);

}  // namespace

Monitor::Monitor(bool tracing) : trace_(tracing), sampler_([this] { sample_until_stopped(); }) {}

Monitor::~Monitor() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  sampler_.join();
}

void Monitor::begin_phase(const std::string& name, const std::string& limiter) {
  if (!name.empty()) log::detail(name);
  const std::lock_guard lock(mutex_);
  if (!phase_.empty()) {
    trace_.span(Stage::kSteps, phase_, phase_start_);
    auto entry = std::find_if(phases_.begin(), phases_.end(),
                              [&](const auto& phase) { return phase.first == phase_; });
    if (entry == phases_.end()) entry = phases_.insert(entry, {phase_, 0});
    entry->second += seconds_since(phase_start_);
  }
  phase_ = name;
  limiter_ = limiter;
  phase_start_ = Clock::now();
}

void Monitor::expect(std::uint64_t plain_bytes) {
  const std::lock_guard lock(mutex_);
  expected_bytes_ = plain_bytes;
  bytes_at_expect_ = gauges_.plain_bytes;
  expect_time_ = Clock::now();
}

Monitor::Progress Monitor::progress() const {
  const std::lock_guard lock(mutex_);
  return {phase_, gauges_.plain_bytes - bytes_at_expect_, expected_bytes_,
          seconds_since(expect_time_)};
}

Monitor::PhaseTimes Monitor::phases() const {
  const std::lock_guard lock(mutex_);
  return phases_;
}

std::string Monitor::limiting_stage() const {
  const std::lock_guard lock(mutex_);
  const auto most =
      std::max_element(samples_.begin(), samples_.end(),
                       [](const auto& a, const auto& b) { return a.second < b.second; });
  return most == samples_.end() ? "" : most->first;
}

const std::string& Monitor::current_limiter() const {
  static const std::string kStorage = "storage";
  static const std::string kCodec = "codec";
  if (2 * gauges_.waiting_for_storage > gauges_.tasks_running) return kStorage;
  return gauges_.tasks_queued > 0 ? kCodec : limiter_;
}

void Monitor::sample_until_stopped() {
  std::unique_lock lock(mutex_);
  std::uint64_t plain = 0;
  std::uint64_t stored = 0;
  Clock::time_point last = Clock::now();
  while (!wake_.wait_for(lock, kSampleInterval, [this] { return stopping_; })) {
    if (!phase_.empty()) ++samples_[current_limiter()];
    const double seconds = seconds_since(last);
    last = Clock::now();
    const auto rate = [&](std::uint64_t& before, std::uint64_t now) {
      return static_cast<double>(now - std::exchange(before, now)) / seconds / 1e9;
    };
    trace_.counter(Stage::kCodec, "throughput (GB/s)", rate(plain, gauges_.plain_bytes));
    trace_.counter(Stage::kCodec, "queue depth", gauges_.tasks_queued);
    trace_.counter(Stage::kStorage, "throughput (GB/s)", rate(stored, gauges_.stored_bytes));
    trace_.counter(Stage::kStorage, "queue depth", gauges_.storage_requests);
  }
}

}  // namespace ckpt
