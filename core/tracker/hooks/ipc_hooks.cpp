#include "core/tracker/hooks/hooks.h"
#include "core/tracker/tracker.h"

namespace ckpt::tracker::hooks {
namespace {

// A context has each block open once, however often the job asks.
bool open_again(Loan loan, int gpu, Address* address) {
  Block* block = tracker().blocks.find_opened(loan, gpu);
  if (block == nullptr) return false;
  ++block->opens;
  *address = block->address;
  return true;
}

Failure open_block(Address* address, const Ticket& ticket) {
  Tracker& state = tracker();
  const Loan first{ticket.lender, ticket.item};
  std::unique_lock lock(state.mutex);
  int gpu = 0;
  CKPT_TRY(driver().current_gpu(&gpu));
  if (ticket.lender == state.status.id) return {kInvalidContext};
  if (!Blocks::can_track(ticket.bytes) || gpu >= static_cast<int>(kGpusMax)) return {kInvalidValue};
  state.gpus.attach(gpu);
  if (open_again(first, gpu, address)) return {};
  lock.unlock();

  Block block{.bytes = ticket.bytes, .gpu = gpu, .loan = first, .opens = 1};
  std::vector<Handle> pieces;
  Failure failure;
  while (!failure && pieces.size() < block.pieces()) {
    Handle piece = 0;
    failure = state.borrow(&piece, {first.lender, first.handle + pieces.size()});
    if (!failure) pieces.push_back(piece);
  }

  lock.lock();
  if (!failure && !open_again(first, gpu, address)) {
    failure = state.blocks.open(block, pieces);
    if (!failure) *address = block.address;
  }
  for (const Handle piece : pieces) state.allocations.release(piece).ignore();
  return failure;
}

}  // namespace

int get_memory_handle(Call& call) {
  Tracker& state = tracker();
  std::unique_lock lock(state.mutex);
  const Block* block = state.blocks.find(call.argument<Address>(1));
  if (block == nullptr) {
    lock.unlock();
    return call.forward();
  }
  if (call.registers[0] == 0 || block->opens > 0) return kInvalidValue;
  Ticket ticket{Ticket::kBlock, 0, state.blocks.offer(*block), block->bytes};
  const Failure failure = state.lender.sign(ticket);
  std::memcpy(call.argument<void*>(0), &ticket, sizeof ticket);
  return failure.code;
}

int open_memory_handle(Call& call) {
  auto* address = call.argument<Address*>(0);
  const auto ticket = call.on_stack<Ticket>();
  if (address != nullptr && ticket.kind == Ticket::kBlock) return open_block(address, ticket).code;
  const int code = call.forward();
  const std::lock_guard lock(tracker().mutex);
  if (code == 0) ++tracker().status.count_of(Obstacle::kDriversImport);
  return code;
}

int close_memory_handle(Call& call) {
  Tracker& state = tracker();
  const auto address = call.argument<Address>(0);
  std::unique_lock lock(state.mutex);
  Block* block = state.blocks.find(address);
  if (block == nullptr) {
    lock.unlock();
    const int code = call.forward();
    lock.lock();
    std::uint32_t& imports = state.status.count_of(Obstacle::kDriversImport);
    if (code == 0 && imports > 0) --imports;
    return code;
  }
  if (block->address != address || block->opens == 0) return kInvalidValue;
  if (--block->opens > 0) return 0;
  state.doomed.push_back(state.blocks.forget(address));
  lock.unlock();
  return state.free_doomed();
}

}  // namespace ckpt::tracker::hooks
