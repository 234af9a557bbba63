#include "core/tracker/tracker.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>

#include "core/tracker/own_image.h"

namespace ckpt::tracker {

extern "C" {
[[gnu::visibility("default")]] constinit Status ckpt_tracker_status;
}

namespace {

// The driver does not work in the child if it had started in the parent, so nothing is lost.
void forget_in_child() {
  tracker_instance = nullptr;
  ckpt_tracker_status = {.has_ungated = ckpt_tracker_status.has_ungated};
  ckpt_tracker_condition = {};
  Descriptor::close_all();
}

[[gnu::constructor]] void start() {
  ::pthread_atfork(nullptr, nullptr, forget_in_child);
  detach_from_own_file();
}

}  // namespace

bool Tracker::has_shadows() const {
  return std::atomic_ref(status.has_visitor) != 0 ||
         std::ranges::any_of(shadow_bytes, [](const auto& bytes) { return bytes != 0; });
}

void Tracker::wait_for_shadows() const {
  for (; has_shadows(); ::usleep(1000)) {
    if (std::atomic_ref(status.has_visitor) != 0) status.welcome = Welcome::kOutstayed;
  }
}

void Tracker::forget_if_ended(int gpu) {
  unsigned flags = 0;
  int is_active = 0;
  if (static_cast<std::size_t>(gpu) >= kGpusMax ||
      driver().primary_state(gpu, &flags, &is_active) || is_active != 0) {
    return;
  }
  const std::lock_guard no_new_captures(gate.captures_mutex());
  const std::lock_guard lock(mutex);
  gate.forget_captures(gpus[gpu].context);
  shelves.forget_context(gpus[gpu].context);
  managed.forget_context(gpus[gpu].context);
  std::erase_if(doomed, [&](const Block& block) {
    if (block.gpu == gpu) blocks.free(block);
    return block.gpu == gpu;
  });
  blocks.free_all_on(gpu);
  gpus.detach(gpu);
}

// cuMemFree waits for all of the context's work, and unmapping does not. Waiting would invalidate a
// capture, so the blocks then stay until its end.
int Tracker::free_doomed() {
  const std::lock_guard no_new_captures(gate.captures_mutex());
  if (gate.has_captures()) return 0;
  std::unique_lock lock(mutex);
  int code = 0;
  const auto once_idle = [&](void* owner, const auto& then) {
    lock.unlock();
    void* current = nullptr;
    driver().current_context(&current).ignore();
    if (current != owner) driver().set_context(owner).ignore();
    if (const Failure failure = driver().wait_for_context()) code = failure.code;
    then();
    if (current != owner) driver().set_context(current).ignore();
    lock.lock();
  };
  for (const Block& block : std::exchange(doomed, {})) {
    once_idle(gpus[block.gpu].context, [] {});
    blocks.free(block);
  }
  for (const ManagedMemory::Range& range : managed.take_doomed())
    once_idle(range.context, [&] { ManagedMemory::unpin(range); });
  return code;
}

Failure Tracker::borrow(Handle* handle, Loan loan) {
  std::vector<Descriptor> answer;
  CKPT_TRY(borrower.ask(LoanRequest::kBorrow, loan, answer));
  const std::lock_guard lock(mutex);
  return allocations.add_loan(handle, loan, answer[0].get());
}

Tracker& make_tracker() {
  Tracker* found = nullptr;
  auto* made = new Tracker(ckpt_tracker_status);
  if (tracker_instance.compare_exchange_strong(found, made)) return *made;
  delete made;
  return *found;
}

}  // namespace ckpt::tracker
