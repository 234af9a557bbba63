#include "core/job/verbs/series.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/base/log.h"
#include "core/job/verbs/retention.h"

namespace ckpt {
namespace {

// Its snapshots would soon be all that the series has.
void refuse_another_job(Repository& repository, std::vector<Listing> earlier, pid_t pid) {
  std::optional<std::vector<std::string>> saved;
  std::string newest;
  for (; !saved && !earlier.empty(); earlier.pop_back()) {
    try {
      newest = earlier.back().name;
      saved = repository.open(newest, Trust::kAnyOwner).manifest.processes[0].command;
    } catch (const Error& error) {
      if (error.id() != ErrorId::kDamaged) throw;
    }
  }
  if (!saved) return;
  const std::vector<std::string> running = command_of(pid);
  if (running.empty() || running == saved) return;
  throw Error({{pid,
                fmt::format("{} is of another command than process {} runs",
                            repository.address_of(newest), pid),
                "Check the PID, or choose another destination. If it is the same job, add --force.",
                ErrorId::kWrongJob}});
}

// Something that is no snapshot may be in the way of the next number.
std::string free_name(const Collection& series, std::vector<Listing> listed) {
  constexpr int kSkipsMax = 100;
  std::string next = series.next_name(listed);
  for (int skips = 0; skips < kSkipsMax; ++skips) {
    std::string name = series.next_name(listed);
    const std::vector<Blocker> blockers = series.repository()->examine(name, false).blockers;
    if (std::ranges::count(blockers, ErrorId::kDestinationTaken, &Blocker::id) == 0) return name;
    listed = {{name}};
  }
  return next;
}

}  // namespace

std::string save_next(const Context& context, const Collection& series, SaveOptions save_options,
                      const SeriesOptions& options) {
  Repository& repository = *series.repository();
  const std::vector<Listing> listed = series.list();
  const std::string name = free_name(series, listed);
  std::vector<Listing> earlier = series.series_in(listed);
  std::erase_if(earlier, [](const Listing& one) { return !one.problem.empty(); });
  if (!earlier.empty()) {
    if (options.checks_job) refuse_another_job(repository, earlier, save_options.pid);
    save_options.parent = repository.directory_of(earlier.back().name);
    save_options.parent_address = repository.address_of(earlier.back().name);
  }
  save_options.replace = false;
  save(context, *snapshot_in(series.repository(), name), save_options);

  try {
    prune(context, repository, std::move(earlier), {.newest = options.keep - 1});
  } catch (const Error& error) {
    context.blockers().add({0, fmt::format("older snapshots stay: {}", error.what()),
                            error.remedy(), error.id(), Blocker::Weight::kWarns});
  }
  return repository.address_of(name);
}

void use_newest_whole(const LocationResolver& locations, const Location& location,
                      std::vector<PassedOver>& passed_over,
                      const std::function<void(SnapshotRef&)>& use) {
  std::optional<Error> failure;
  try {
    return use(*locations.resolve(location));
  } catch (const Error& error) {
    if (error.id() != ErrorId::kNoSnapshot || location.kind == Location::Kind::kPipe) throw;
    failure = error;
  }
  const Collection series = locations.collect(location);
  // A running series adds snapshots and removes others meanwhile, so it is listed anew each time.
  for (std::set<std::string> tried;;) {
    std::vector<Listing> left = series.series_in(series.list());
    std::erase_if(left, [&](const Listing& one) { return tried.contains(one.name); });
    if (left.empty()) throw Error(*failure);
    tried.insert(left.back().name);
    const std::unique_ptr<SnapshotRef> snapshot =
        snapshot_in(series.repository(), left.back().name);
    try {
      use(*snapshot);
      return log::note("took " + snapshot->name());
    } catch (const Error& error) {
      const bool is_unreadable =
          error.id() == ErrorId::kDamaged || error.id() == ErrorId::kRenamed ||
          (error.id() == ErrorId::kIoError &&
           std::string_view(error.what()).find(snapshot->name()) != std::string_view::npos);
      if (!is_unreadable && error.id() != ErrorId::kNoSnapshot) throw;
      log::note(fmt::format("passed over {}: {}", snapshot->name(), error.what()));
      passed_over.push_back({snapshot->name(), error});
      failure = error;
    }
  }
}

}  // namespace ckpt
