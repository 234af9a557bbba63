#pragma once

#include <future>
#include <map>
#include <mutex>

#include "core/job/migration/arrival_memory.h"

namespace ckpt {

/// This host as the target of migrations, for `serve`.
class MigrationHost final : public MigrationTarget {
 public:
  /// Runs restore() with the migration's `record` in a process of its own, so that the job is not
  /// the server's child afterwards, and waits. Cancels that once `is_unwanted`. Throws its error.
  using Restore = std::function<void(const Arrival&, const Path& snapshot, const Path& record,
                                     const std::function<bool()>& is_unwanted)>;

  struct Options {
    Path snapshots;
    Path records;
    Restore restore;
  };

  /// Refuses without the privileges to restore.
  MigrationHost(const Context& context, Options options);

  std::vector<Blocker> check(const Manifest& job, const Arrival& arrival) override;
  void prepare(const Arrival& arrival) override;
  Decision decide(const std::string& id, bool go) override;

  void forget(const std::string& id) override;

  ArrivalSpools& spools() { return memory_; }
  /// Ends the frozen jobs whose sources have said nothing for ten minutes. Their snapshots, and any
  /// that other migrations have left, go to the disk at once, and are deleted after a day.
  void give_up_on_old_arrivals() noexcept;

 private:
  void restore_frozen(const Arrival& arrival);

  const Context& context_;
  const Options options_;
  ArrivalMemory memory_;
  std::mutex mutex_;
  std::map<std::string, std::shared_future<void>> preparations_;
};

}  // namespace ckpt
