#pragma once

#include "core/job/context.h"
#include "core/job/group/memo.h"

namespace ckpt {

/// How the workers of a job's nodes keep in step, in one save or restore. All must make the same
/// calls in the same order. A call that waits throws if another node has failed, or is late by more
/// than the seat's patience. Use it from one thread at a time.
class Council {
 public:
  using Step = Memo::Step;
  /// One for each node, by rank.
  using Texts = std::vector<std::string>;

  /// How many times as long it waits for a step that may have a whole snapshot to move.
  static constexpr int kLongStepFactor = 10;

  /// Keeps the references.
  Council(const Context& context, const Seat& seat)
      : context_(context), seat_(seat), pipe_(seat.socket), heard_(seat.addresses.size()) {}

  const Seat& seat() const { return seat_; }
  bool is_leader() const { return seat_.rank == 0; }

  /// Returns when all nodes have come to `step`. Node 0 `decides` what each gets for its `text`.
  std::string meet(Step step, const std::string& text = "",
                   const std::function<Texts(const Texts&)>& decide = nullptr);
  /// The first half of that, in which only node 0 waits. The others get no texts.
  Texts gather(Step step, const std::string& text = "");
  /// The second half, in which all but node 0 wait. Without `texts`, each gets an empty one.
  std::string scatter(Step step, const Texts& texts = {});
  /// See Vote.
  unsigned vote(unsigned bits);
  /// Tells the others at once, so that they need not wait for this node's rollback.
  void give_up(const Error& cause);

 private:
  Duration patience_for(Step step) const;
  void send(const Memo& memo);
  Memo next(Step step, Clock::time_point start);
  Error silence(Step step) const;

  const Context& context_;
  const Seat& seat_;
  MemoPipe pipe_;
  std::vector<std::optional<Memo>> heard_;  // by node 0, and not yet answered
};

/// Such as "node 3 (192.0.2.4)".
std::string node_name(unsigned rank, const std::vector<std::string>& addresses);

}  // namespace ckpt
