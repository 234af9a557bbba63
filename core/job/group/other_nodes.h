#pragma once

#include "core/job/capture/company.h"
#include "core/job/group/link_guard.h"

namespace ckpt {

/// The company of one node of a job on several. No node's processes are dumped before all have
/// stopped sending, or run on before all are dumped. Node 0 commits last, and only its snapshot
/// makes the others' count.
class OtherNodes final : public Company {
 public:
  /// Keeps the references.
  OtherNodes(const Context& context, const Seat& seat)
      : context_(context), council_(context, seat) {}

  /// Before all else: node 0 gives the snapshot's number, and all get it.
  std::uint64_t share_number(std::uint64_t number);
  /// After all else: returns once node 0 has removed the snapshots that are not to stay.
  void share_pruning() { council_.scatter(Memo::Step::kPruned); }

  void join(Survey& survey, SavePlan& plan) override;
  void before_pause() override { council_.meet(Memo::Step::kReady); }
  void before_capture() override;
  void after_capture(Save& save) override;
  void before_commit() override;
  void after_commit() override;
  void give_up(const Error& cause) override;

 private:
  const Context& context_;
  Council council_;
  std::optional<LinkGuard> guard_;
  pid_t root_ = 0;
  std::set<TcpEnds> held_;
};

}  // namespace ckpt
