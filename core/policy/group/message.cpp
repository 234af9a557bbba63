#include "core/policy/group/message.h"

#include "core/format/json_fields.h"

namespace ckpt::supervisor {

inline auto names(Ending::Kind /*kind*/) {
  return std::array{"job-ended", "was-finished", "saved", "no-last-snapshot", "quit", "failed"};
}

}  // namespace ckpt::supervisor

namespace ckpt::group {

inline auto names(Order::Kind /*kind*/) {
  return std::array{"start", "restore", "check-parent", "save", "save-last", "pass-notice", "stop"};
}

template <typename Visit>
void fields(Application& application, Visit visit) {
  visit("version", application.version);
  visit("nodes", application.nodes);
  visit("rank", application.rank);
  visit("address", application.address);
  visit("start", application.start);
}

template <typename Visit>
void fields(Order& order, Visit visit) {
  visit("kind", order.kind);
  visit("addresses", order.addresses);
  visit("snapshot", order.snapshot);
  visit("frugal", order.is_frugal);
}

template <typename Visit>
void fields(PartEnd& end, Visit visit) {
  visit("status", end.status);
  visit("told", end.was_told);
}

template <typename Visit>
void fields(Farewell& farewell, Visit visit) {
  visit("kind", farewell.kind);
  visit("status", farewell.status);
  visit("error", farewell.error);
}

template <typename Visit>
void fields(Message& message, Visit visit) {
  visit("operation", message.operation);
  visit("memo", message.memo);
  visit("order", message.order);
  visit("refusal", message.refusal);
  visit("farewell", message.farewell);
  visit("application", message.application);
  visit("end", message.end);
  visit("death", message.death);
  visit("notice", message.has_notice);
}

std::optional<Message> Message::parse(std::string_view text) {
  return has_modest_shape(text) ? try_parse_as<Message>(text) : std::nullopt;
}

std::string Message::text() const { return to_json_value(*this).dump(); }

}  // namespace ckpt::group
