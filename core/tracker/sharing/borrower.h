#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "core/tracker/sharing/descriptor.h"
#include "core/tracker/sharing/loans.h"

namespace ckpt::tracker {

/// The process's connections to its lenders. Each lasts as long as some loan does. `mutex` guards
/// it, and `ask` alone takes that itself.
class Borrower {
 public:
  Borrower(std::mutex& mutex, Partners& partners) : mutex_(mutex), partners_(partners) {}

  /// Adds the lender's answer to `descriptors`. A loan that is granted must be given back.
  Failure ask(LoanRequest::Kind kind, Loan loan, std::vector<Descriptor>& descriptors);
  /// Never waits.
  void give_back(Loan loan);
  /// Waits a little, since a process closes its sockets some time after it has begun to end.
  bool has_ended(std::uint64_t lender) const;

 private:
  struct Connection {
    Descriptor socket;
    Partner* partner;
    unsigned uses = 0;
    std::vector<Handle> to_give_back;
  };

  Failure connect(std::uint64_t lender);
  void leave(std::uint64_t lender);

  std::mutex& mutex_;
  Partners& partners_;
  std::mutex one_question_;  // taken before `mutex_`
  std::map<std::uint64_t, Connection> connections_;
};

}  // namespace ckpt::tracker
