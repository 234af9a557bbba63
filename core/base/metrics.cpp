#include "core/base/metrics.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "core/base/file.h"
#include "core/base/log.h"
#include "core/base/units.h"

namespace ckpt {
namespace {

constexpr std::size_t kLocationsMax = 256;
constexpr const char* kLastSnapshot = "ckpt_last_snapshot_timestamp_seconds";

struct Family {
  const char* name;
  const char* type;
  const char* help;
};

constexpr std::array<Family, 11> kFamilies = {{
    {"ckpt_commands_total", "counter", "Commands, by result: ok or an error id."},
    {"ckpt_command_duration_seconds", "summary", "How long commands took."},
    {"ckpt_pause_seconds", "summary", "How long commands paused their jobs."},
    {"ckpt_raw_bytes_total", "counter", "The size of snapshots before compression."},
    {"ckpt_stored_bytes_total", "counter", "What saves added to storage, or others read of it."},
    {kLastSnapshot, "gauge", "When the last good snapshot was stored."},
    {"ckpt_wake_seconds", "summary", "How long parked processes waited for their GPU memory."},
    {"ckpt_server_requests_total", "counter", "Requests, by result: ok or an error id."},
    {"ckpt_server_request_duration_seconds", "summary", "How long requests took."},
    {"ckpt_server_received_bytes_total", "counter", "The bodies of requests."},
    {"ckpt_server_sent_bytes_total", "counter", "The bodies of replies."},
}};

std::string quoted(const std::string& value) {
  std::string text = "\"";
  for (const char c : printable(value)) {
    if (c == '\\' || c == '"') text += '\\';
    text += c;
  }
  return text + '"';
}

std::string series_of(const std::string& name, const Metrics::Labels& labels) {
  std::string list;
  for (const auto& [key, value] : labels)
    list += fmt::format("{}{}={}", list.empty() ? "" : ",", key, quoted(value));
  return list.empty() ? name : fmt::format("{}{{{}}}", name, list);
}

}  // namespace

void Metrics::add(const std::string& name, const Labels& labels, double amount) {
  const std::string series = series_of(name, labels);
  const std::lock_guard lock(mutex_);
  samples_[series] += amount;
}

void Metrics::observe(const std::string& name, const Labels& labels, double value) {
  add(name + "_sum", labels, value);
  add(name + "_count", labels);
}

void Metrics::note_snapshot(const std::string& location, const Labels& users_labels) {
  Labels labels = {{"location", location}};
  for (const auto& [key, value] : users_labels) {
    std::string name = "label_" + key;
    std::ranges::replace_if(
        name, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
    labels[name] = value;
  }
  const std::lock_guard lock(mutex_);
  // The location is the last label. An earlier snapshot there may have had other ones.
  const std::string ending = fmt::format("location={}}}", quoted(location));
  std::erase_if(samples_, [&](const auto& sample) { return sample.first.ends_with(ending); });
  samples_[series_of(kLastSnapshot, labels)] = static_cast<double>(wall_time()) / 1e9;
  const auto first = samples_.lower_bound(kLastSnapshot);
  const auto last = samples_.lower_bound(fmt::format("{}}}", kLastSnapshot));
  if (static_cast<std::size_t>(std::distance(first, last)) <= kLocationsMax) return;
  samples_.erase(std::min_element(
      first, last, [](const auto& a, const auto& b) { return a.second < b.second; }));
}

std::string Metrics::text() const {
  const std::lock_guard lock(mutex_);
  std::string text;
  for (const Family& family : kFamilies) {
    text += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", family.name, family.help, family.type);
    for (const auto& [series, value] : samples_) {
      if (series.starts_with(family.name)) text += fmt::format("{} {}\n", series, value);
    }
  }
  return text;
}

bool Metrics::load(const std::string& text) {
  const std::lock_guard lock(mutex_);
  for (const std::string_view line : split(text, "\r\n")) {
    if (line.starts_with('#')) continue;
    const std::size_t space = line.rfind(' ');
    double value = 0;
    if (!line.starts_with("ckpt_") || space == std::string_view::npos ||
        std::from_chars(line.data() + space + 1, line.data() + line.size(), value).ec !=
            std::errc())
      return false;
    samples_[std::string(line.substr(0, space))] = value;
  }
  return true;
}

}  // namespace ckpt
