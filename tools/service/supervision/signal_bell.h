#pragma once

#include "tools/service/supervision/child_job.h"

namespace ckpt::service {

/// Takes all of this process's signals from now on, and turns them into a supervisor's calls.
class SignalBell final : public supervisor::Bell {
 public:
  /// Keeps the references. A `notice` of 0 is none. Other signals go on to `job`. While there is no
  /// job, one that asks for an end is a call to quit. Without any, so is each that would be fatal.
  SignalBell(Children& children, int notice, ChildJob* job);

  std::optional<supervisor::Call> wait(Duration patience,
                                       const std::vector<int>& descriptors) override;

 private:
  std::optional<supervisor::Call> answer(int signal, bool is_from_terminal);

  Children& children_;
  const int notice_;
  ChildJob* const job_;
  UniqueFd signals_;
};

}  // namespace ckpt::service
