#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include "core/tracker/driver.h"
#include "core/tracker/protocol.h"

// How trackers share GPU memory. The driver's descriptors would keep the memory on the card through
// a checkpoint, and CRIU cannot dump them, so the job never gets one. It gets a ticket, which the
// importing tracker presents to the exporting one. Both then know of the loan.
namespace ckpt::tracker {

/// The content of a CUDA IPC handle, or the message that waits in an exported descriptor.
struct Ticket {
  enum Kind : std::uint64_t {
    kAllocation = 0x434c4154504b43,  // "CKPTALC"
    kBlock = 0x4b4c4254504b43,       // "CKPTBLK"
    kEvent = 0x54564554504b43,       // "CKPTEVT"
  };

  Kind kind{};
  std::uint64_t lender = 0;
  std::uint64_t item = 0;   ///< A handle, that of a block's first piece, or an event's slot.
  std::uint64_t bytes = 0;  ///< Of a block.
  std::array<std::uint64_t, 4> unused{};
};
static_assert(sizeof(Ticket) == 64);

/// One allocation of another process's.
struct Loan {
  std::uint64_t lender = 0;
  Handle handle = 0;

  bool operator==(const Loan&) const = default;
};

/// From a borrower to a lender. All but kGiveBack get a LoanAnswer, with a descriptor.
struct LoanRequest {
  enum Kind : std::uint64_t { kBorrow, kGiveBack, kEventTable };

  Kind kind = kBorrow;
  std::uint64_t borrower = 0;
  Handle handle = 0;
};

struct LoanAnswer {
  std::int64_t code = 0;
};

/// The abstract Unix socket where a lender listens.
struct LenderAddress {
  explicit LenderAddress(std::uint64_t lender);
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&name); }

  sockaddr_un name{.sun_family = AF_UNIX};
  socklen_t size;
};

ucred peer_of(int socket);

/// Tells ckpt, by way of the status, whom the process shares with. Not thread-safe.
class Partners {
 public:
  explicit Partners(Status& status) : status_(status) {}

  std::uint64_t own_id();
  /// Its entry, which the caller clears at the end. Null if the table is full.
  Partner* add(const Partner& partner);

 private:
  Status& status_;
  std::array<Partner, kPartnersMax> table_;
};

}  // namespace ckpt::tracker
