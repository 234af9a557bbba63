#pragma once

#include <mutex>
#include <string>
#include <string_view>

#include "core/base/units.h"

namespace ckpt {

enum class Stage { kSteps, kGpu, kCriu, kCodec, kStorage };

/// Collects events in the Trace Event JSON that Perfetto opens, a track per stage. Any thread may
/// add to it; a disabled trace ignores all. Names must need no escaping.
class Trace {
 public:
  explicit Trace(bool enabled) : enabled_(enabled) {}

  /// Work of the calling thread, from `start` until now.
  void span(Stage stage, std::string_view name, Clock::time_point start);
  /// Like span, for work that overlaps other work of the same stage.
  void request(Stage stage, std::string_view name, Clock::time_point start, std::uint64_t bytes);
  void counter(Stage stage, std::string_view name, double value);

  std::string to_json() const;

 private:
  void add(Stage stage, std::string_view name, Clock::time_point time, std::string_view rest);

  const bool enabled_;
  const Clock::time_point origin_ = Clock::now();
  mutable std::mutex mutex_;
  std::string events_;
};

/// Shows a step in the trace, for as long as it lives.
class Traced {
 public:
  Traced(Trace& trace, Stage stage, const char* name) : trace_(trace), stage_(stage), name_(name) {}
  Traced(const Traced&) = delete;
  Traced& operator=(const Traced&) = delete;
  ~Traced() { trace_.span(stage_, name_, start_); }

 private:
  Trace& trace_;
  const Stage stage_;
  const char* name_;
  const Clock::time_point start_ = Clock::now();
};

}  // namespace ckpt
