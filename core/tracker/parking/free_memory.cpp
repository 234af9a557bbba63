#include "core/tracker/parking/free_memory.h"

#include <poll.h>

#include "core/tracker/futex.h"
#include "core/tracker/message.h"
#include "core/tracker/parking/settings.h"
#include "core/tracker/tracker.h"

namespace ckpt::tracker {
namespace {

// 5 GiB of an H100, which is room for several contexts.
constexpr std::uint64_t kHeadroomPart = 16;
constexpr int kAnswerPatienceMs = 200;
// For the neighbours to hold still. With an earlier answer to go by, it need not be long.
constexpr std::chrono::milliseconds kFirstPatience(3000);
constexpr std::chrono::milliseconds kLaterPatience(5);

std::optional<parking::Neighbours> ask(int arbiter, const parking::Report& question) {
  pollfd answered{arbiter, POLLIN, 0};
  parking::Neighbours answer;
  std::vector<Descriptor> unwanted;
  if (!send_message(arbiter, question) || ::poll(&answered, 1, kAnswerPatienceMs) != 1 ||
      !receive_message(arbiter, answer, unwanted)) {
    return std::nullopt;
  }
  return answer;
}

}  // namespace

std::uint64_t FreeMemory::own_bytes(int gpu) const {
  return tracker_.status.gpus[gpu].tracked_bytes + tracker_.allocations.parked_bytes(gpu);
}

std::uint64_t FreeMemory::share_of(std::uint64_t total_bytes) {
  return share_settings().shares() ? total_bytes - total_bytes / kHeadroomPart : total_bytes;
}

std::uint64_t FreeMemory::allowance_on(int gpu) {
  int current = 0;
  std::size_t free_bytes = 0;
  std::size_t total_bytes = 0;
  if (totals_[gpu] == 0 && !driver().current_gpu(&current) && current == gpu &&
      !driver().memory_info(&free_bytes, &total_bytes)) {
    totals_[gpu] = total_bytes;
  }
  const std::uint64_t total = totals_[gpu];
  return total == 0 ? UINT64_MAX : minus_or_zero(share_of(total), own_bytes(gpu));
}

std::optional<std::uint64_t> FreeMemory::on(int gpu) {
  const auto free_bytes = share_settings().shares() ? without_neighbours(gpu) : std::nullopt;
  return free_bytes ? std::optional(std::min(*free_bytes, allowance_on(gpu))) : std::nullopt;
}

// Frameworks take differences of these answers for their own use of memory. So an answer counts
// only if no neighbour's memory has come or gone around the driver's.
std::optional<std::uint64_t> FreeMemory::without_neighbours(int gpu) {
  const ShareSettings& settings = share_settings();
  parking::Report question{.kind = parking::Report::Kind::kQuestion,
                           .terms = settings.present_terms()};
  if (driver().gpu_uuid(question.condition.gpus[0].uuid.data(), gpu)) return std::nullopt;
  std::atomic<std::uint64_t>& capacity = capacities_[gpu];
  std::optional<std::uint64_t> unsteady;
  for (const auto deadline = now() + (capacity != 0 ? kLaterPatience : kFirstPatience);
       now() < deadline; ::usleep(1000)) {
    const Descriptor arbiter(settings.meeting.connect());
    std::size_t free_bytes = 0;
    std::size_t total_bytes = 0;
    const auto before = ask(arbiter.get(), question);
    if (!before || driver().memory_info(&free_bytes, &total_bytes)) continue;
    const auto after = ask(arbiter.get(), question);
    // Another user's job may have said anything.
    unsteady = std::min(minus_or_zero(free_bytes + before->others_bytes, before->own_bytes),
                        minus_or_zero(total_bytes, own_bytes(gpu)));
    if (!after || before->version == 0 || after->version != before->version) continue;
    capacity = *unsteady + own_bytes(gpu);
    return unsteady;
  }
  if (capacity == 0 && unsteady) capacity = *unsteady + own_bytes(gpu);
  return capacity != 0 ? std::optional(minus_or_zero(capacity, own_bytes(gpu))) : std::nullopt;
}

}  // namespace ckpt::tracker
