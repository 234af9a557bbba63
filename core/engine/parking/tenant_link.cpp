#include "core/engine/parking/tenant_link.h"

#include <algorithm>

#include "core/os/unix_socket.h"
#include "core/tracker/message.h"

namespace ckpt {
namespace {

using parking::GpuShare;

void cut_down(parking::Condition& condition) {
  constexpr std::uint64_t kMost = std::uint64_t{1} << 42U;
  for (std::uint64_t* number : {&condition.idle_ms, &condition.slack_bytes, &condition.ram_bytes})
    *number = std::min(*number, kMost);
  for (GpuShare& gpu : condition.gpus) {
    for (std::uint64_t* bytes :
         {&gpu.movable_bytes, &gpu.parked_bytes, &gpu.wanted_bytes, &gpu.free_bytes}) {
      *bytes = std::min(*bytes, kMost);
    }
  }
}

}  // namespace

TenantLink::TenantLink(UniqueFd socket) : socket_(std::move(socket)) {
  const auto peer = option_of(socket_.get(), SO_PEERCRED, ucred{.uid = static_cast<uid_t>(-1)});
  process_ = status_or_blank(peer.pid).id;
  user_ = peer.uid;
}

bool TenantLink::receive(Clock::time_point now) {
  parking::Report report;
  std::vector<UniqueFd> unwanted;
  errno = 0;
  if (is_gone_ || !tracker::receive_message(socket_.get(), report, unwanted, MSG_DONTWAIT) ||
      report.protocol > parking::kProtocol) {
    is_gone_ = is_gone_ || errno != EAGAIN;
    return false;
  }
  cut_down(report.condition);
  const BytesByGpu had = bytes(&GpuShare::movable_bytes);
  const parking::Report before = std::exchange(report_, report);
  if (before.condition.is_changing != 0 || had != bytes(&GpuShare::movable_bytes)) ++changes_;
  if (report.order != before.order) free_bytes_ = bytes(&GpuShare::free_bytes);
  last_use_ = now - Duration(report.condition.idle_ms);
  return true;
}

BytesByGpu TenantLink::bytes(std::uint64_t GpuShare::*which) const {
  BytesByGpu found;
  for (const GpuShare& gpu : condition().gpus) {
    if (gpu.*which > 0) found[gpu.uuid] += gpu.*which;
  }
  return found;
}

// One that is not sent gets no answer, just as one to a process that is stopped.
void TenantLink::send(parking::Order order) {
  order.number = ++orders_;
  tracker::send_message(socket_.get(), order);
}

void TenantLink::reassure() const {
  if (has_finished() && condition().want != parking::Want::kNothing)
    tracker::send_message(socket_.get(), parking::Order{parking::Order::Kind::kWait});
}

std::optional<parking::Answer> TenantLink::answer() const {
  if (is_gone_) return parking::Answer::kDone;
  return report_.order == orders_ ? std::optional(report_.answer) : std::nullopt;
}

}  // namespace ckpt
