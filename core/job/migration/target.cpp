#include "core/job/migration/target.h"

#include <fmt/core.h>
#include <unistd.h>

#include "core/base/log.h"
#include "core/base/scope_exit.h"
#include "core/job/migration/arrival_record.h"
#include "core/job/preflight/host_checks.h"

namespace ckpt {

namespace {

constexpr std::chrono::minutes kFrozenTimeMax(10);

constexpr std::chrono::hours kLeftOverTimeMax(24);

auto age_of(const Path& path) {
  return std::chrono::file_clock::now() - std::filesystem::last_write_time(path);
}

// Two jobs seldom share this, and then a fill is only lost.
std::string origin_of(const Manifest& job) {
  return fmt::format("{} {}", job.host.name, job.processes.at(0).pid);
}

}  // namespace

MigrationHost::MigrationHost(const Context& context, Options options)
    : context_(context),
      options_(std::move(options)),
      memory_(context, {options_.snapshots, options_.records.parent_path() / "in-memory"}) {
  require_privileges(context, true);
}

std::vector<Blocker> MigrationHost::check(const Manifest& job, const Arrival& arrival) {
  {
    // An earlier try whose ABORT never came must not take the room of this one.
    const std::lock_guard lock(mutex_);
    std::erase_if(filled_, [&](const auto& entry) { return entry.second.job == origin_of(job); });
  }
  Blockers blockers(context_.cancellation(), {arrival.allowed});
  Snapshot draft{job, {}};
  const GpuPlacement placement =
      make_site(context_, draft, arrival.options, Arriving())->check(blockers);
  // The job will join this process's cgroup.
  check_freezer(::getpid(), blockers);
  // With --wait-gpu the user expects the memory to come free.
  if (arrival.wait_for_gpu == Duration(0)) blockers.add(placement.shortages(gpu_needs(job)));
  std::vector<Blocker> found = blockers.list();
  for (Blocker& blocker : found) blocker.pid = 0;  // it would name another process at the source
  return found;
}

bool MigrationHost::fill(const Arrival& arrival, const Manifest& job,
                         std::span<const Extent> extents) {
  {
    const std::lock_guard lock(mutex_);
    // A client whose link broke asks again.
    if (!filled_.try_emplace(arrival.id, Filled{origin_of(job)}).second) return true;
  }
  const auto is_unwanted = [&] {
    const std::lock_guard lock(mutex_);
    return !filled_.contains(arrival.id) || context_.cancellation().is_requested() ||
           is_called_off(options_.records / arrival.id);
  };
  const std::string name = arriving_snapshot(arrival.id);
  UniqueFd blocks = options_.fill(arrival, memory_.find(name).value_or(options_.snapshots / name),
                                  job, extents, is_unwanted);
  const std::lock_guard lock(mutex_);
  const auto entry = filled_.find(arrival.id);
  if (entry == filled_.end() || !blocks) return false;
  entry->second = {origin_of(job), std::move(blocks)};
  return true;
}

UniqueFd MigrationHost::take_filled_blocks(const std::string& id) {
  const std::lock_guard lock(mutex_);
  auto entry = filled_.extract(id);
  return entry ? std::move(entry.mapped().blocks) : UniqueFd();
}

void MigrationHost::prepare(const Arrival& arrival) {
  std::unique_lock lock(mutex_);
  // A client whose link broke asks again, and gets the first answer.
  const std::shared_future<void> preparation =
      preparations_
          .try_emplace(arrival.id, std::async(std::launch::deferred,
                                              [this, arrival] { restore_frozen(arrival); }))
          .first->second;
  lock.unlock();
  preparation.get();
}

void MigrationHost::restore_frozen(const Arrival& arrival) {
  const UniqueFd blocks = take_filled_blocks(arrival.id);
  make_private_directory(options_.records);
  const Path record = options_.records / arrival.id;
  if (!expect_arrival(context_, record)) {
    if (find_arrival(context_, record)) return;
    throw Error(Outcome::kUndone, "the server was restarted while it restored the job",
                "Migrate it again.", ErrorId::kMigrationFailed);
  }
  const std::string name = arriving_snapshot(arrival.id);
  const ScopeExit unpin([&] { memory_.unpin(name); });
  options_.restore(arrival, memory_.pin(name), {record, blocks.get()},
                   [&] { return context_.cancellation().is_requested() || is_called_off(record); });
}

Decision MigrationHost::decide(const std::string& id, bool go) {
  make_private_directory(options_.records);
  take_filled_blocks(id).reset();
  Decision decision = decide_arrival(context_, options_.records / id, go);

  std::unique_lock lock(mutex_);
  const auto preparation = preparations_.extract(id);
  lock.unlock();
  if (preparation && decision.state == Decision::State::kAborted) {
    // The source may need the GPU that a restore under way is filling.
    preparation.mapped().wait();
    decision = decide_arrival(context_, options_.records / id, false);
  }
  return decision;
}

void MigrationHost::forget(const std::string& id) {
  memory_.remove(arriving_snapshot(id));
  for (const std::string& name : {arriving_snapshot(id), precopy_snapshot(id)})
    remove_in_background(options_.snapshots / name);
}

void MigrationHost::give_up_on_old_arrivals() noexcept {
  try {
    std::unique_lock lock(mutex_);
    std::erase_if(filled_, [](const auto& entry) {
      return Clock::now() - entry.second.since > kFrozenTimeMax;
    });
    lock.unlock();
    memory_.move_idle_to_disk();
    for (const Journal& journal : context_.journals.all()) {
      if (journal.state != JobState::kArrived || journal.arrival.parent_path() != options_.records)
        continue;
      if (age_of(journal.arrival) < kFrozenTimeMax) continue;
      if (decide_arrival(context_, journal.arrival, false).state != Decision::State::kAborted)
        continue;
      log::event(fmt::format(
          "gave up on process {}, whose source has gone silent; its snapshot stays in {}",
          journal.top_process(),
          memory_.find(journal.source.filename())
              .value_or(options_.snapshots / journal.source.filename())
              .string()));
    }
    for (const std::string& name : list_directory(options_.snapshots)) {
      if (is_migration_snapshot(name) && age_of(options_.snapshots / name) > kLeftOverTimeMax)
        remove_tree(options_.snapshots / name);
    }
  } catch (const std::exception& error) {
    log::note(error.what());
  }
}

}  // namespace ckpt
