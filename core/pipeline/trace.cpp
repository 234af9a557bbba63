#include "core/pipeline/trace.h"

#include <fmt/core.h>

#include <array>
#include <atomic>

namespace ckpt {
namespace {

constexpr std::array kStageNames = {"steps", "gpu", "criu", "codec", "storage"};
std::atomic<std::uint64_t> next_number = 1;

double microseconds(Clock::duration duration) {
  return std::chrono::duration<double, std::micro>(duration).count();
}

}  // namespace

void Trace::span(Stage stage, std::string_view name, Clock::time_point start) {
  if (!enabled_) return;
  add(stage, name, start,
      fmt::format(R"("ph":"X","dur":{:.1f})", microseconds(Clock::now() - start)));
}

void Trace::request(Stage stage, std::string_view name, Clock::time_point start,
                    std::uint64_t bytes) {
  if (!enabled_) return;
  const std::string identity = fmt::format(R"("cat":"request","id":{})", next_number++);
  add(stage, name, start, fmt::format(R"("ph":"b",{},"args":{{"bytes":{}}})", identity, bytes));
  add(stage, name, Clock::now(), fmt::format(R"("ph":"e",{})", identity));
}

void Trace::counter(Stage stage, std::string_view name, double value) {
  if (!enabled_) return;
  add(stage, name, Clock::now(), fmt::format(R"("ph":"C","args":{{"value":{:.3f}}})", value));
}

void Trace::add(Stage stage, std::string_view name, Clock::time_point time, std::string_view rest) {
  thread_local const std::uint64_t kThread = kStageNames.size() + next_number++;
  const std::string event =
      fmt::format(R"(,{}{{"name":"{}","pid":{},"tid":{},"ts":{:.1f},{}}})", '\n', name,
                  static_cast<int>(stage) + 1, kThread, microseconds(time - origin_), rest);
  const std::lock_guard lock(mutex_);
  events_ += event;
}

std::string Trace::to_json() const {
  std::string json = R"({"traceEvents":[)";
  for (std::size_t i = 0; i < kStageNames.size(); ++i) {
    json += fmt::format(R"({}{{"name":"process_name","ph":"M","pid":{},"args":{{"name":"{}"}}}})",
                        i == 0 ? "\n" : ",\n", i + 1, kStageNames[i]);
  }
  const std::lock_guard lock(mutex_);
  return json + events_ + "\n]}\n";
}

}  // namespace ckpt
