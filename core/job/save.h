#pragma once

#include "core/job/survey.h"

namespace ckpt {

struct SaveRequest {
  pid_t pid = 0;
  Path destination;
  bool stop = false;
  bool replace = false;
};

/// `ckpt save`. If it throws kUndone or kRefused, the job runs as before.
void save(const Context& context, const SaveRequest& request);

}  // namespace ckpt
