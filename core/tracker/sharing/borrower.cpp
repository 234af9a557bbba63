#include "core/tracker/sharing/borrower.h"

#include <poll.h>

#include "core/tracker/message.h"

namespace ckpt::tracker {
namespace {

constexpr int kEndPatienceMs = 5000;

Failure put_question(int socket, const LoanRequest& request, std::vector<Descriptor>& descriptors) {
  for (pollfd room{socket, POLLOUT, 0}; !send_message(socket, request); ::poll(&room, 1, -1)) {
    if (errno != EAGAIN) return {kInvalidHandle};
  }
  LoanAnswer answer;
  if (!receive_message(socket, answer, descriptors)) return {kInvalidHandle};
  return {static_cast<int>(answer.code)};
}

}  // namespace

Failure Borrower::connect(std::uint64_t lender) {
  if (connections_.contains(lender)) return {};
  Descriptor socket(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  if (socket.get() < 0) return {kOperatingSystem};
  const LenderAddress address(lender);
  if (::connect(socket.get(), address.get(), address.size) != 0) return {kInvalidHandle};
  Partner* partner = partners_.add({lender, peer_of(socket.get()).pid, 1});
  if (partner == nullptr) return {kOutOfMemory};
  connections_.emplace(lender, Connection{std::move(socket), partner});
  return {};
}

// When the connection closes, the lender counts all its loans as returned.
void Borrower::leave(std::uint64_t lender) {
  const auto entry = connections_.find(lender);
  Connection& connection = entry->second;
  if (--connection.uses == 0) {
    *connection.partner = {};
    connections_.erase(entry);
    return;
  }
  // What finds no room in the socket waits for the next time.
  std::erase_if(connection.to_give_back, [&](Handle handle) {
    return send_message(connection.socket.get(), LoanRequest{LoanRequest::kGiveBack, 0, handle});
  });
}

// Two processes may ask each other at once, and each needs its mutex to answer.
Failure Borrower::ask(LoanRequest::Kind kind, Loan loan, std::vector<Descriptor>& descriptors) {
  const std::lock_guard alone(one_question_);
  std::unique_lock lock(mutex_);
  CKPT_TRY(connect(loan.lender));
  Connection& connection = connections_.find(loan.lender)->second;
  ++connection.uses;
  const LoanRequest request{kind, partners_.own_id(), loan.handle};
  const std::size_t before = descriptors.size();
  lock.unlock();
  Failure failure = put_question(connection.socket.get(), request, descriptors);
  lock.lock();
  const bool is_lent = !failure && kind == LoanRequest::kBorrow;
  // The kernel drops a descriptor that is over the process's limit.
  if (!failure && descriptors.size() == before) failure = {kOperatingSystem};
  if (is_lent && failure) connection.to_give_back.push_back(loan.handle);
  if (!is_lent || failure) leave(loan.lender);
  return failure;
}

void Borrower::give_back(Loan loan) {
  connections_.find(loan.lender)->second.to_give_back.push_back(loan.handle);
  leave(loan.lender);
}

bool Borrower::has_ended(std::uint64_t lender) const {
  pollfd hang_up{connections_.find(lender)->second.socket.get(), 0, 0};
  return ::poll(&hang_up, 1, kEndPatienceMs) > 0;
}

}  // namespace ckpt::tracker
