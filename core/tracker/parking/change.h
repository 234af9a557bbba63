#pragma once

namespace ckpt::tracker {

/// While it lives, the GPU may have more or less of the process's tracked memory than the status
/// says. The arbiter is told of its start and its end, so that it can say what is free.
class Change {
 public:
  Change();
  Change(const Change&) = delete;
  Change& operator=(const Change&) = delete;
  ~Change();
};

}  // namespace ckpt::tracker
