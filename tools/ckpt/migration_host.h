#pragma once

#include <future>
#include <map>
#include <mutex>

#include "core/job/context.h"

namespace ckpt {

/// This host as the target of migrations, for `serve`. Each job is restored by a `ckpt restore` of
/// its own, and none of them is the server's child afterwards.
class MigrationHost final : public MigrationTarget {
 public:
  /// Refuses without the privileges to restore.
  MigrationHost(const Context& context, Path snapshots, Path records);

  std::vector<Blocker> check(const Manifest& job, const Arrival& arrival) override;
  void prepare(const Arrival& arrival) override;
  Decision decide(const std::string& id, bool go) override;

  void forget(const std::string& id) override;

  /// Ends the frozen jobs whose sources have said nothing for ten minutes. Their snapshots, and any
  /// that other migrations have left, go after a day.
  void give_up_on_old_arrivals() const noexcept;

 private:
  void restore_frozen(const Arrival& arrival) const;

  const Context& context_;
  const Path snapshots_;
  const Path records_;
  std::mutex mutex_;
  std::map<std::string, std::shared_future<void>> preparations_;
};

}  // namespace ckpt
