#include "core/store/series.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "core/base/log.h"
#include "core/pipeline/verify.h"

namespace ckpt {
namespace {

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

std::vector<Listing> readable_in(const Collection& series, const std::vector<Listing>& listed) {
  std::vector<Listing> readable = series.series_in(listed);
  std::erase_if(readable, [](const Listing& one) { return !one.problem.empty(); });
  return readable;
}

// Whether an older snapshot could do better than the one whose use ended in `error`.
bool is_at_fault(Pipeline& pipeline, const SnapshotRef& snapshot, const Error& error) {
  if (error.id() != ErrorId::kIoError)
    return is_unreadable(error) || error.id() == ErrorId::kNoSnapshot;
  // The device that failed may be any that the command uses, so the snapshot is read on its own.
  try {
    Snapshot opened = snapshot.open(Trust::kAnyOwner);
    verify_snapshot(pipeline, opened);
    return false;
  } catch (const Error& again) {
    return is_unreadable(again);
  }
}

bool use_if_whole(Pipeline& pipeline, const SnapshotRef& snapshot,
                  std::vector<PassedOver>& passed_over,
                  const std::function<void(const SnapshotRef&)>& use) {
  try {
    use(snapshot);
    log::note("took " + snapshot.address());
    return true;
  } catch (const Error& error) {
    if (!is_at_fault(pipeline, snapshot, error)) throw;
    log::note(fmt::format("passed over {}: {}", snapshot.address(), error.what()));
    passed_over.push_back({snapshot.address(), error});
    return false;
  }
}

}  // namespace

NextInSeries next_in(const Collection& series) {
  const std::vector<Listing> listed = series.list();
  return {{series.repository(), free_name(series, listed)}, readable_in(series, listed), listed};
}

CheckedParts check_newest(Pipeline& pipeline, const Collection& series) {
  const std::vector<Listing> earlier = readable_in(series, series.list());
  if (earlier.empty()) return {};
  return series.repository()->check_parent(pipeline, earlier.back().name, nullptr);
}

void refuse_unless_writable(const NextInSeries& next) {
  std::vector<Blocker> blockers = next.snapshot.examine(false).blockers;
  if (!blockers.empty()) throw Error(std::move(blockers));
}

std::optional<Manifest> manifest_if_whole(const SnapshotRef& snapshot) {
  try {
    return snapshot.open(Trust::kAnyOwner).manifest;
  } catch (const Error& error) {
    if (error.id() != ErrorId::kDamaged && error.id() != ErrorId::kNoSnapshot) throw;
    return std::nullopt;
  }
}

void use_newest_whole(Pipeline& pipeline, Places& places, const Location& location,
                      std::vector<PassedOver>& passed_over,
                      const std::function<void(const SnapshotRef&)>& use) {
  std::optional<Error> failure;
  try {
    return use(places.resolve(location));
  } catch (const Error& error) {
    if (error.id() != ErrorId::kNoSnapshot || location.kind == Location::Kind::kPipe) throw;
    failure = error;
  }
  const Collection series = places.collect(location);
  // A running series adds snapshots and removes others meanwhile, so it is listed anew each time.
  for (std::set<std::string> tried;;) {
    std::vector<Listing> left = series.series_in(series.list());
    std::erase_if(left, [&](const Listing& one) { return tried.contains(one.name); });
    if (left.empty()) throw Error(*failure);
    const SnapshotRef snapshot{series.repository(), left.back().name};
    tried.insert(snapshot.name);
    if (use_if_whole(pipeline, snapshot, passed_over, use)) return;
    failure = passed_over.back().error;
  }
}

void use_first_whole(Pipeline& pipeline, const Collection& series,
                     const std::vector<std::uint64_t>& numbers,
                     std::vector<PassedOver>& passed_over,
                     const std::function<void(const SnapshotRef&)>& use) {
  for (const std::uint64_t number : numbers) {
    if (use_if_whole(pipeline, series.member(number), passed_over, use)) return;
  }
  throw Error(passed_over.at(0).error);
}

}  // namespace ckpt
