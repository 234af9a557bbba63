#include "core/job/destination.h"

#include <fmt/core.h>
#include <unistd.h>

#include "core/base/log.h"
#include "core/job/journal.h"
#include "core/os/host.h"
#include "core/process/job_files.h"

namespace ckpt {

namespace {

// Compression seldom does better, even on a job with many zeros.
constexpr std::uint64_t kBestRatio = 4;

}  // namespace

DestinationFacts check_destination(const Context& context, SnapshotRef& place, bool replace,
                                   std::uint64_t bytes, Blockers& blockers) {
  DestinationFacts facts;
  if (!blockers.attempt([&] { facts = place.examine(replace); })) return facts;
  const Path location = place.name();
  for (const Journal& journal : Journal::all()) {
    if ((journal.source == location || journal.destination == location) && !journal.is_obsolete()) {
      facts.blockers = {
          {journal.root,
           fmt::format("{} is in use for process {}", location.string(), journal.root),
           "Choose another destination."}};
    }
  }
  blockers.add(facts.blockers);
  if (facts.in_memory && place.directory())
    facts.free_bytes = std::min(facts.free_bytes, spare_memory(::getpid()));
  if (!facts.blockers.empty() || facts.free_bytes >= bytes) return facts;

  // How well the job compresses is not known yet. It is worth a try if a failure can be undone,
  // which needs room in memory for what does not fit.
  const std::string shortage =
      fmt::format("{} has {} free, and the job holds {}", location.string(),
                  format_size(facts.free_bytes), format_size(bytes));
  const std::uint64_t rescue = facts.in_memory ? 0 : facts.free_bytes;
  const bool worth_a_try = place.directory() ? rescue + context.memory_budget() >= bytes
                                             : facts.free_bytes >= bytes / kBestRatio;
  if (facts.free_bytes >= kMiB && worth_a_try) {
    log::note(shortage + "; it fits only if it compresses");
  } else {
    blockers.add({0, shortage, "Free some space there, or choose another destination."});
  }
  return facts;
}

void check_not_held(const SnapshotRef& place, const DestinationFacts& facts,
                    const std::vector<pid_t>& pids, Blockers& blockers) {
  if (!facts.replaces_directory) return;
  const Path directory = place.name();
  std::error_code missing;
  for (const HeldFile& file : find_held_files(pids, {})) {
    if (!std::filesystem::equivalent(file.handle, directory, missing)) continue;
    blockers.add(
        {file.pid,
         fmt::format("process {} is using the directory {}, which a snapshot would replace",
                     file.pid, directory.string()),
         fmt::format("Choose another, such as {}.", (directory / "snap").string())});
  }
}

Compression compression_for(const Context& context, const DestinationFacts& destination,
                            std::uint64_t bytes) {
  const Compression chosen = context.settings.compression;
  const bool tight = destination.free_bytes < bytes + bytes / 16;
  return chosen == Compression::kAuto && tight ? Compression::kAlways : chosen;
}

}  // namespace ckpt
