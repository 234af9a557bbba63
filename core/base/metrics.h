#pragma once

#include <map>
#include <mutex>
#include <string>

namespace ckpt {

/// Samples for Prometheus, of the metrics that docs/monitoring.md lists. Any thread may use it.
class Metrics {
 public:
  /// The values may be any bytes.
  using Labels = std::map<std::string, std::string>;

  void add(const std::string& name, const Labels& labels, double amount = 1);
  /// For a summary.
  void observe(const std::string& name, const Labels& labels, double value);
  /// Notes that one has just been stored. Only the latest few hundred locations are remembered.
  void note_snapshot(const std::string& location, const Labels& users_labels);

  /// In Prometheus's text format.
  std::string text() const;
  /// Takes over the samples in what text() gave. False if it is any other text.
  bool load(const std::string& text);

 private:
  mutable std::mutex mutex_;
  std::map<std::string, double> samples_;  // by name and labels, as they are written
};

}  // namespace ckpt
