#pragma once

#include <mutex>

// When memory runs out the kernel kills the largest process, and that is the job. A worker's death
// costs only its command, so it asks to go first.
namespace ckpt {

/// Makes this process the out-of-memory killer's first choice, if the kernel lets it.
void volunteer_as_oom_victim();

/// While one lives, this process has its former score, which a program that it starts inherits.
/// CRIU's death, or that of a holder or a keeper, would harm the job.
class FormerOomScore {
 public:
  FormerOomScore();
  ~FormerOomScore();

 private:
  std::scoped_lock<std::mutex> lock_;
};

}  // namespace ckpt
