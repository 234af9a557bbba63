#pragma once

#include <array>
#include <optional>

#include "core/base/error.h"
#include "core/base/file.h"
#include "core/base/units.h"

namespace ckpt {

/// What the workers of a job's nodes say to each other, between node 0 and one other. Their
/// supervisors carry it.
struct Memo {
  enum class Step {
    kFailed,  ///< At any time, and for all nodes.
    kVote,
    // Of a save:
    kNumber,
    kReady,
    kFenced,
    kDumped,
    kOpen,  ///< Of a restore too.
    kStored,
    kPruned,
    // Of a restore:
    kClear,
    kBuilt,
  };

  Step step = Step::kFailed;
  unsigned rank = 0;  ///< Of the node that is not node 0, or of the one that has failed.
  std::string text;
  std::optional<Blocker> failure;
};

/// See json_fields.h.
inline auto names(Memo::Step /*step*/) {
  return std::array{"failed", "vote",   "number", "ready", "fenced", "dumped",
                    "open",   "stored", "pruned", "clear", "built"};
}

template <typename Visit>
void fields(Memo& memo, Visit visit) {
  visit("step", memo.step);
  visit("rank", memo.rank);
  visit("text", memo.text);
  visit("failure", memo.failure);
}

/// One end of the socket between a worker and its supervisor. It never waits unless it is asked to.
class MemoPipe {
 public:
  /// `socket` must outlive it.
  explicit MemoPipe(int socket) : socket_(socket) {}

  void send(const Memo& memo);
  /// Goes on with what send() has left. False while some of that is still left.
  bool flush();
  std::optional<Memo> receive();
  /// Until flush() or receive() can go on, for `patience` at most.
  void wait(Duration patience) const;

 private:
  int socket_;
  std::string unsent_;
  std::string unread_;
};

/// A node's place in one save or restore of its job.
struct Seat {
  unsigned rank = 0;
  std::vector<std::string> addresses;  ///< Of all nodes, by rank.
  int socket = -1;                     ///< For a MemoPipe. The worker inherits it.
  Duration patience{0};                ///< For the others, while the job is paused.
  /// Host memory is written during the pause, since an earlier save ran short of it.
  bool is_frugal = false;
};

}  // namespace ckpt
