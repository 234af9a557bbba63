#pragma once

#include <future>
#include <map>
#include <mutex>

#include "core/job/migration/arrival_memory.h"
#include "core/job/rebuild/site.h"

namespace ckpt {

/// This host as the target of migrations, for `serve`.
class MigrationHost final : public MigrationTarget {
 public:
  /// Runs restore() at the migration's `site` in a process of its own, so that the job is not
  /// the server's child afterwards, and waits. Cancels that once `is_unwanted`. Throws its error.
  using Restore = std::function<void(const Arrival&, const Path& snapshot, const Arriving& site,
                                     const std::function<bool()>& is_unwanted)>;
  /// Runs fill_for_arrival() likewise, since a server has no use for the driver, on the upload that
  /// is to become `snapshot`. Returns the outlet of a BlockQueue, or none if it has filled nothing.
  using Fill = std::function<UniqueFd(const Arrival&, const Path& snapshot, const Manifest& job,
                                      std::span<const Extent> extents,
                                      const std::function<bool()>& is_unwanted)>;

  struct Options {
    Path snapshots;
    Path records;
    Restore restore;
    Fill fill;
  };

  /// Refuses without the privileges to restore.
  MigrationHost(const Context& context, Options options);

  std::vector<Blocker> check(const Manifest& job, const Arrival& arrival) override;
  bool fill(const Arrival& arrival, const Manifest& job, std::span<const Extent> extents) override;
  void prepare(const Arrival& arrival) override;
  Decision decide(const std::string& id, bool go) override;

  void forget(const std::string& id) override;

  ArrivalSpools& spools() { return memory_; }
  /// Ends the frozen jobs whose sources have said nothing for ten minutes. Their snapshots, and any
  /// that other migrations have left, go to the disk at once, and are deleted after a day. Frees
  /// the GPU memory that was filled ten minutes ago for a job that has not come.
  void give_up_on_old_arrivals() noexcept;

 private:
  void restore_frozen(const Arrival& arrival);
  UniqueFd take_filled_blocks(const std::string& id);

  const Context& context_;
  const Options options_;
  ArrivalMemory memory_;
  std::mutex mutex_;
  std::map<std::string, std::shared_future<void>> preparations_;
  // By migration. One that has no queue yet is being filled, and that ends if its entry goes.
  struct Filled {
    std::string job;  // its host and PID
    UniqueFd blocks;
    Clock::time_point since = Clock::now();
  };
  std::map<std::string, Filled> filled_;
};

}  // namespace ckpt
