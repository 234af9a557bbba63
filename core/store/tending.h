#pragma once

#include <variant>

#include "core/base/blockers.h"
#include "core/store/ledger.h"

// What a supervisor does to its series, other than to add snapshots.
namespace ckpt {

/// Takes the lease, and finds out how the job is to go on. Refuses if the series is another
/// command's, or if its job still runs on this host.
struct Opening {
  std::vector<std::string> command;
  bool is_fresh = false;  ///< Give up the job that the series has, if it has one.
};

/// The job has been continued from the snapshot `origin`, or without one is about to start.
struct Beginning {
  std::vector<std::string> command;
  std::optional<std::uint64_t> origin;
  std::vector<std::uint64_t> damaged;  ///< Those that could not be restored.
};

struct Renewal {};

/// Gives the lease up.
struct Closing {
  bool is_finished = false;
  std::optional<std::uint64_t> crashed_from;
};

/// Finds out whether the job has finished, and where its node 0 is. It changes nothing.
struct Inquiry {};

using Tending = std::variant<Renewal, Opening, Beginning, Closing, Inquiry>;

/// The answer to an Opening or an Inquiry.
struct Prospects {
  bool is_finished = false;
  std::vector<std::uint64_t> candidates;  ///< To continue from, the best first. With none, start.
  std::string writer;                     ///< The last before this one.
  std::optional<Invitation> invitation;
};

/// See json_fields.h.
template <typename Visit>
void fields(Prospects& prospects, Visit visit) {
  visit("finished", prospects.is_finished);
  visit("candidates", prospects.candidates);
  visit("writer", prospects.writer);
  visit("invitation", prospects.invitation);
}

/// `blockers` says which differences the user allows.
Prospects tend(const Collection& series, const Writer& writer, const Tending& tending,
               Blockers blockers, const Cancellation& cancellation);

}  // namespace ckpt
