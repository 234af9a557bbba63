#pragma once

#include <map>
#include <optional>
#include <set>

#include "core/agent/thread.h"
#include "core/tracker/sharing/descriptor.h"
#include "core/tracker/sharing/loans.h"

namespace ckpt::tracker {

struct Tracker;

/// Answers other trackers, on a thread that starts with the process's first export. An allocation
/// lives as long as a loan or a descriptor of it does. The tracker's mutex guards it.
class Lender {
 public:
  explicit Lender(Tracker& tracker) : tracker_(tracker) {}

  /// Sets the ticket's lender, who is then ready for it.
  Failure sign(Ticket& ticket);
  /// Gives the job a descriptor that stands for the allocation: one end of a pair of sockets, which
  /// CRIU can dump wherever it is, and whose last close shows at the other end.
  Failure make_descriptor(int* fd, Handle handle);

 private:
  /// A borrower's connection, or our end of a descriptor.
  struct Claim {
    Descriptor socket;
    std::multiset<Handle> handles;
    Partner* partner = nullptr;
  };

  Failure start();
  Claim* watch(Descriptor socket, std::uint32_t events);
  void run();
  bool accept();
  bool answer(Claim& claim);
  Failure lend(Claim& claim, const LoanRequest& request, int* fd);
  void end(int socket);

  Tracker& tracker_;
  Descriptor listener_{-1};
  Descriptor events_{-1};
  std::map<int, Claim> claims_;  // by socket
  agent::Thread thread_;
  bool is_running_ = false;
};

/// What one of make_descriptor() stands for, whichever process made it. Nothing for any other.
std::optional<Ticket> ticket_in(int fd);

}  // namespace ckpt::tracker
