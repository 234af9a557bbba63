#pragma once

#include "core/resources/kind.h"

// The steps that go through every kind of resource, so that no verb need name one.
namespace ckpt {

using Kinds = std::span<const kinds::Kind* const>;

/// Each step takes them in this order, so it is also the order of their blockers.
Kinds all_kinds();

/// Takes `step` for each of `kinds` that has it.
template <typename Step, typename... Arguments>
void for_each_kind(Kinds kinds, Step kinds::Kind::*step, Arguments&&... arguments) {
  for (const kinds::Kind* kind : kinds) {
    if (kind->*step != nullptr) (kind->*step)(arguments...);
  }
}

/// The Captures of one save, or the Rebuilds of one restore. They are destroyed last to first.
template <typename Share>
class Shares {
 public:
  Shares() = default;
  Shares(Shares&&) noexcept = default;
  ~Shares() {
    while (!shares_.empty()) shares_.pop_back();
  }

  /// Adds one for each of `kinds` that has `make`. They keep the reference to `scope`.
  template <typename Make, typename Scope>
  void add(Kinds kinds, Make kinds::Kind::*make, const Scope& scope) {
    for (const kinds::Kind* kind : kinds) {
      if (kind->*make != nullptr) add((kind->*make)(scope));
    }
  }
  void add(std::unique_ptr<Share> share) { shares_.push_back(std::move(share)); }

  template <typename Step, typename... Arguments>
  void each(Step step, Arguments&&... arguments) {
    for (const auto& share : shares_) std::invoke(step, *share, arguments...);
  }

 private:
  std::vector<std::unique_ptr<Share>> shares_;
};

/// Looks at each process once, and touches none.
JobResources survey_resources(const std::vector<pid_t>& tree);

/// Adds what CRIU could not dump, even after prepare_for_dump.
void check_for_save(const JobResources& resources, const Privileges& privileges,
                    Blockers& blockers);

/// Adds what has come in the way since, if anything.
void check_frozen(const JobResources& resources, const Privileges& privileges, Blockers& blockers);

/// Clears away, in the living ones of `processes`, what is in CRIU's way and harmless to change.
void prepare_for_dump(const std::vector<ProcessId>& processes);

CriuDump::Subject dump_subject_of(const JobResources& resources);

/// Notes in `manifest` what a restore must find or connect, as far as that is quick to tell.
/// Refuses if a file has lost its name.
void describe_resources(const JobResources& resources, Manifest& manifest);

/// The same with all the rest, for a job that still runs. A migration's target checks this draft.
void draft_resources(Pipeline& pipeline, const JobResources& resources, Manifest& manifest);

}  // namespace ckpt
