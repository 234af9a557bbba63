#pragma once

#include "core/policy/group/group.h"
#include "tools/oci/pods/launch.h"

namespace ckpt {

/// The place of a container among those of its name in the pods of an Indexed Job, which are the
/// nodes of one job. They have one series.
class PodGroup {
 public:
  /// What their series has in its name, where that of a pod by itself has the pod's number.
  static constexpr const char* kSeriesSuffix = "all";

  /// Nothing if the container is to be saved by itself. Refuses if the group could never meet.
  static std::optional<PodGroup> of(const PodLaunch& launch);

  unsigned rank() const { return application_.rank; }

  /// Changes the spec in `bundle`, so that a tracked job can go on using its former addresses.
  static void add_address_book(const Path& bundle);

  /// As supervisor::supervise. It waits for the other pods until `deadline`.
  supervisor::Ending supervise(supervisor::Plan plan, supervisor::Crew& crew,
                               supervisor::Bell& bell, supervisor::Ward& ward,
                               Clock::time_point deadline) const;

 private:
  PodGroup(group::Application application, std::string host_address, Location series)
      : application_(std::move(application)),
        host_address_(std::move(host_address)),
        series_(std::move(series)) {}

  group::Application application_;
  std::string host_address_;
  Location series_;
};

}  // namespace ckpt
