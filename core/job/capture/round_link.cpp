#include "core/job/capture/round_link.h"

#include <sys/mman.h>

#include <cerrno>
#include <new>

#include "core/base/error.h"

namespace ckpt {

RoundLink::RoundLink() {
  void* page =
      ::mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) throw os_error("map memory", errno);
  shared_ = new (page) Shared();
}

RoundLink::~RoundLink() { ::munmap(shared_, sizeof(Shared)); }

bool RoundLink::call_off() {
  Stage stage = Stage::kPreparing;
  return shared_->stage.compare_exchange_strong(stage, Stage::kCalledOff) ||
         stage == Stage::kCalledOff;
}

void RoundLink::give_notice() { shared_->has_notice = true; }

bool RoundLink::report_death() {
  if (shared_->stage >= Stage::kCaptured) return false;
  shared_->has_death = true;
  return true;
}

bool RoundLink::is_called_off() const { return shared_->stage == Stage::kCalledOff; }

bool RoundLink::has_ended_job() const { return shared_->stage == Stage::kEnded; }

Clock::time_point RoundLink::paused_at() const { return shared_->paused_at; }

void RoundLink::begin_pause() {
  shared_->paused_at = Clock::now();
  if (shared_->stage.exchange(Stage::kPausing) != Stage::kCalledOff) return;
  shared_->stage = Stage::kCalledOff;
  throw Error(Outcome::kUndone, "the save gave way to a last one", "Nothing is needed.",
              ErrorId::kInterrupted);
}

void RoundLink::end_capture() { shared_->stage = Stage::kCaptured; }

bool RoundLink::has_notice() const { return shared_->has_notice; }

bool RoundLink::may_lack_a_process() const { return shared_->has_death; }

void RoundLink::note_end_of_job() { shared_->stage = Stage::kEnded; }

}  // namespace ckpt
