#include "core/gpu/reservation.h"

#include <set>

namespace ckpt {
namespace {

// The driver may take this long to notice that memory's last descriptor has been closed.
constexpr std::chrono::seconds kTimeToFreeFilled(1);

// All or none, so that two commands cannot each hold what the other waits for.
std::optional<std::vector<HostLock>> try_lock_gpus(const std::vector<GpuUse>& needs) {
  std::set<std::string> uuids;
  for (const GpuUse& need : needs) uuids.insert(need.uuid);
  std::vector<HostLock> locks;
  for (const std::string& uuid : uuids) {
    auto lock = HostLock::try_acquire("gpu-" + to_hex(hash_of(text_bytes(uuid))));
    if (!lock) return std::nullopt;
    locks.push_back(std::move(*lock));
  }
  return locks;
}

}  // namespace

std::vector<HostLock> reserve_gpu_room(GpuHost& host, const std::vector<GpuUse>& needs,
                                       const GpuWait& wait, FilledRoom filled) {
  Clock::time_point deadline = Clock::now() + wait.patience;
  WaitNotice lock_notice("another ckpt command to finish with the GPU");
  WaitNotice room_notice("free GPU memory");
  for (;; std::this_thread::sleep_for(5 * kPollInterval)) {
    const bool is_late = Clock::now() >= deadline;
    if (auto locks = try_lock_gpus(needs)) {
      // In this order, so that memory which is freed meanwhile does not count twice.
      Inventory now = host.inventory();
      if (filled.uses) now = now.without(filled.uses());
      std::vector<Blocker> blockers = now.shortages(needs);
      if (blockers.empty()) return std::move(*locks);
      if (filled.give_up) {
        std::exchange(filled, {}).give_up();
        deadline = std::max(deadline, Clock::now() + kTimeToFreeFilled);
        continue;
      }
      if (is_late || wait.cancellation.is_requested()) throw Error(std::move(blockers));
      room_notice.tick();
      continue;
    }
    wait.cancellation.throw_if_requested();
    if (is_late && wait.patience > Duration(0)) {
      throw Error({{0, "another ckpt command is still putting a job on the GPU",
                    "Wait until it has finished, or raise --wait-gpu.", ErrorId::kInUse}});
    }
    lock_notice.tick();
  }
}

}  // namespace ckpt
