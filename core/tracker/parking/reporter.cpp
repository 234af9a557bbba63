#include "core/tracker/parking/reporter.h"

#include "core/tracker/message.h"
#include "core/tracker/parking/settings.h"

namespace ckpt::tracker {

extern "C" {
constinit parking::Condition ckpt_tracker_condition;
}

void Reporter::connect(Master master, Descriptor socket) {
  const std::lock_guard lock(mutex_);
  links_[master] = {std::move(socket)};
  terms_ = share_settings().present_terms();
}

int Reporter::socket_of(Master master) {
  const std::lock_guard lock(mutex_);
  return links_[master].socket.get();
}

void Reporter::answer(Master master, std::uint32_t order, parking::Answer answer) {
  const std::lock_guard lock(mutex_);
  Link& link = links_[master];
  link.order = order;
  link.answer = answer;
  link.is_behind = true;
}

void Reporter::note_failure(Failure failure) {
  const std::lock_guard lock(mutex_);
  failure_ = failure;
  for (Link& link : links_) link.is_behind = true;
}

void Reporter::send_if_changed(parking::Condition before) {
  static_assert(std::has_unique_object_representations_v<parking::Condition>);
  before.idle_ms = ckpt_tracker_condition.idle_ms;
  const bool has_changed = std::memcmp(&before, &ckpt_tracker_condition, sizeof before) != 0;
  for (Link& link : links_) {
    if (link.socket.get() < 0 || !(has_changed || link.is_behind)) continue;
    parking::Report report{.terms = terms_,
                           .order = link.order,
                           .answer = link.answer,
                           .code = failure_.code,
                           .condition = ckpt_tracker_condition};
    std::string_view(failure_.call).copy(report.call.data(), report.call.size() - 1);
    link.is_behind = !send_message(link.socket.get(), report);
  }
}

}  // namespace ckpt::tracker
