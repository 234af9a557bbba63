#include "core/tracker/hooks/hooks.h"
#include "core/tracker/tracker.h"

namespace ckpt::tracker::hooks {
namespace {

constexpr unsigned kInterprocess = 4;
constexpr unsigned kAtLeast = 0;

using Slot = SharedEvents::Slot;

struct Record {
  Slot* slot;
  std::uint32_t number;
};

std::optional<SharedEvents::Event> shared_event(void* event) {
  if (tracker().events.is_empty()) return std::nullopt;
  const std::lock_guard lock(tracker().mutex);
  const SharedEvents::Event* found = tracker().events.find(event);
  return found != nullptr && found->slot != nullptr ? std::optional(*found) : std::nullopt;
}

// Nothing if the ordinary event is the one to wait for.
std::optional<Record> awaited_record(void* event) {
  const auto shared = shared_event(event);
  if (!shared) return std::nullopt;
  const Record last{shared->slot, shared->slot->last_record};
  return last.number != shared->own_record ? std::optional(last) : std::nullopt;
}

void* stream_of(const Call& call, std::size_t index) {
  void* stream = call.argument<void*>(index);
  return stream == nullptr && call.is_per_thread ? std::bit_cast<void*>(kPerThreadStream) : stream;
}

Address address_of(const Record& record) {
  return std::bit_cast<Address>(&record.slot->word_of(record.number));
}

bool is_capturing(void* stream) {
  int status = 0;
  return tracker().gate.has_captures() && !driver().capture_status(stream, &status) && status != 0;
}

void forget_event(void* event) {
  const std::lock_guard lock(tracker().mutex);
  const SharedEvents::Event* found = tracker().events.find(event);
  if (found != nullptr && found->slot == nullptr)
    --tracker().status.count_of(Obstacle::kDriversImport);
  tracker().events.remove(event);
}

// Makes an ordinary event, which `add` then enters among the shared ones.
template <typename Add>
int make_shared_event(void** result, unsigned flags, Add add) {
  void* event = nullptr;
  if (const Failure failure = driver().create_event(&event, flags)) return failure.code;
  const std::lock_guard lock(tracker().mutex);
  if (const Failure failure = add(event)) {
    driver().destroy_event(event).ignore();
    return failure.code;
  }
  *result = event;
  return 0;
}

Failure fetch_table(std::uint64_t lender) {
  Tracker& state = tracker();
  std::unique_lock lock(state.mutex);
  if (lender == state.status.id) return {kInvalidContext};
  if (state.events.has_table(lender)) return {};
  lock.unlock();
  std::vector<Descriptor> answer;
  CKPT_TRY(state.borrower.ask(LoanRequest::kEventTable, {lender}, answer));
  lock.lock();
  return state.events.add_table(lender, answer[0].get());
}

}  // namespace

int create_event(Call& call) {
  auto** result = call.argument<void**>(0);
  const auto flags = call.argument<unsigned>(1);
  const bool is_shared =
      result != nullptr && (flags & kInterprocess) != 0 && (flags & kUntimedEvent) != 0;
  const auto add = [](void* event) { return tracker().events.add_own(event); };
  if (is_shared && make_shared_event(result, flags & ~kInterprocess, add) == 0) return 0;
  const int code = call.forward();
  // An event ends with its context too, and another can then get its address.
  if (code == 0 && !tracker().events.is_empty()) forget_event(*result);
  return code;
}

int destroy_event(Call& call) {
  if (!tracker().events.is_empty()) forget_event(call.argument<void*>(0));
  return call.forward();
}

int get_event_handle(Call& call) {
  auto* result = call.argument<void*>(0);
  const auto shared = shared_event(call.argument<void*>(1));
  if (result == nullptr || !shared || !shared->own_slot) return call.forward();
  Ticket ticket{Ticket::kEvent, 0, *shared->own_slot};
  const std::lock_guard lock(tracker().mutex);
  const Failure failure = tracker().lender.sign(ticket);
  std::memcpy(result, &ticket, sizeof ticket);
  return failure.code;
}

int open_event_handle(Call& call) {
  auto** result = call.argument<void**>(0);
  const auto ticket = call.on_stack<Ticket>();
  if (result == nullptr || ticket.kind != Ticket::kEvent) {
    if (const int code = call.forward()) return code;
    const std::lock_guard lock(tracker().mutex);
    tracker().events.add_drivers(*result);
    ++tracker().status.count_of(Obstacle::kDriversImport);
    return 0;
  }
  if (const Failure failure = fetch_table(ticket.lender)) return failure.code;
  return make_shared_event(result, kUntimedEvent, [&](void* event) {
    return tracker().events.add_opened(event, ticket.lender, ticket.item);
  });
}

// Within a graph the event is an ordinary one.
int record_event(Call& call) {
  void* event = call.argument<void*>(0);
  const int code = call.forward();
  const auto shared = shared_event(event);
  if (code != 0 || !shared) return code;
  void* stream = stream_of(call, 1);
  Record record{shared->slot, shared->slot->last_record};
  Failure failure;
  if (!is_capturing(stream)) {
    record.number = ++record.slot->last_record;
    failure = driver().write_word(stream, address_of(record), record.number, 0);
    if (failure) record.slot->word_of(record.number) = record.number;
  }
  const std::lock_guard lock(tracker().mutex);
  if (SharedEvents::Event* entry = tracker().events.find(event)) entry->own_record = record.number;
  return failure.code;
}

int query_event(Call& call) {
  const std::optional<Record> record = awaited_record(call.argument<void*>(0));
  if (!record) return call.forward();
  return record->slot->has_finished(record->number) ? 0 : kNotReady;
}

int wait_for_event(Call& call) {
  const std::optional<Record> record = awaited_record(call.argument<void*>(0));
  if (!record) return call.forward();
  while (!record->slot->has_finished(record->number)) ::usleep(20);
  return 0;
}

int have_stream_wait(Call& call) {
  const std::optional<Record> record = awaited_record(call.argument<void*>(1));
  if (!record) return call.forward();
  if (record->slot->has_finished(record->number)) return 0;
  return driver()
      .wait_for_word(stream_of(call, 0), address_of(*record), record->number, kAtLeast)
      .code;
}

}  // namespace ckpt::tracker::hooks
