#pragma once

#include "core/policy/supervisor/surroundings.h"
#include "core/store/parts.h"
#include "tools/service/service.h"
#include "tools/service/supervision/children.h"

namespace ckpt::service {

/// Tells the user of a result.
using Reporter = std::function<void(const Verb&, const Result&)>;

/// Carries out a restore in another way than by run(), in the process that has been forked for it.
using Restorer = std::function<Result(const RestoreJob&)>;

/// Does a supervisor's work by requests on this host. Each is made by a fork of this process, which
/// must therefore have no other thread. A request is undone if this process dies.
class HostCrew final : public supervisor::Crew {
 public:
  /// `save` says how each snapshot is taken, but for its PID. Its `stop` is whether one may end the
  /// job. `rank` is this node's, if the job has several. Keeps the reference, and must outlive its
  /// tasks.
  HostCrew(Children& children, SaveJob save, Settings settings, Reporter report,
           Restorer restorer = nullptr, unsigned rank = 0)
      : children_(children),
        save_(std::move(save)),
        settings_(std::move(settings)),
        report_(std::move(report)),
        restorer_(std::move(restorer)),
        own_snapshots_(place_of_parts(save_.to, rank)) {}

  std::unique_ptr<supervisor::Task> tend(const Writer& writer, const Tending& tending) override;
  std::unique_ptr<supervisor::Task> check_host() override;
  std::unique_ptr<supervisor::Task> save(const Round& round, bool is_last) override;
  std::unique_ptr<supervisor::Task> check_parent() override;
  std::unique_ptr<supervisor::Task> recover(ProcessId job) override;
  std::unique_ptr<supervisor::Task> restore(const std::vector<std::uint64_t>& snapshots,
                                            const std::optional<Seat>& seat) override;

 private:
  /// Without the hooks, metrics and reports that are meant for saves and restores.
  std::unique_ptr<supervisor::Task> start_chore(Verb verb);

  Children& children_;
  const SaveJob save_;
  const Settings settings_;
  const Reporter report_;
  const Restorer restorer_;
  const Location own_snapshots_;
};

}  // namespace ckpt::service
