#pragma once

#include <algorithm>

#include "core/engine/device/tracker_link.h"

namespace ckpt {

/// The time for which ckpt has contexts on a job's GPUs. They take memory that the job may want, so
/// an allocation that fails meanwhile says so, and waits until the visit is over. Whoever has a
/// context shares the ownership of this. Any thread may use it.
class Visit {
 public:
  /// Each of them must be told too, by TrackerLink::begin_visit in each of its sessions.
  explicit Visit(std::vector<TrackerLink> hosts) : hosts_(std::move(hosts)) {}
  Visit(const Visit&) = delete;
  Visit& operator=(const Visit&) = delete;
  ~Visit() {
    for (const TrackerLink& host : hosts_) host.end_visit();
  }

  bool is_unwanted() const { return std::ranges::any_of(hosts_, &TrackerLink::is_visit_unwanted); }

 private:
  const std::vector<TrackerLink> hosts_;
};

}  // namespace ckpt
