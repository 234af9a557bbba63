#pragma once

#include "core/tracker/parking/meeting.h"

namespace ckpt::tracker {

/// What `ckpt run --share` has told this process. All is read as it starts, since the job may
/// change its environment.
struct ShareSettings {
  bool shares() const { return terms.job != 0; }
  /// With the PID namespace that the process is in now.
  parking::Terms present_terms() const;

  parking::Terms terms;
  parking::Meeting meeting;
};

const ShareSettings& share_settings();

}  // namespace ckpt::tracker
