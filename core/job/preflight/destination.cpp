#include "core/job/preflight/destination.h"

#include <fmt/core.h>
#include <unistd.h>

#include "core/base/log.h"
#include "core/os/host.h"

namespace ckpt {

namespace {

// Compression seldom does better, even on a job with many zeros.
constexpr std::uint64_t kBestRatio = 4;

void check_not_held(const Path& directory, std::span<const HeldFile> files, Blockers& blockers) {
  for (const HeldFile& file : files) {
    if (!is_same_file(file.handle, directory)) continue;
    blockers.add(
        {file.pid,
         fmt::format("process {} is using the directory {}, which a snapshot would replace",
                     file.pid, directory.string()),
         fmt::format("Choose another, such as {}.", (directory / "snap").string()),
         ErrorId::kInUse});
  }
}

}  // namespace

DestinationFacts check_destination(const Context& context, const SnapshotRef& destination,
                                   const DestinationUse& use, Blockers& blockers) {
  const std::uint64_t bytes = use.bytes;
  DestinationFacts facts;
  if (!blockers.attempt([&] { facts = destination.examine(use.replace); })) return facts;
  const std::string address = destination.address();
  for (const Journal& journal : context.journals.all()) {
    if ((journal.source == address || journal.destination == address) && !journal.is_obsolete()) {
      facts.blockers = {{journal.root,
                         fmt::format("{} is in use for process {}", address, journal.root),
                         "Choose another destination.", ErrorId::kInUse}};
    }
  }
  blockers.add(facts.blockers);
  if (facts.replaces_directory) check_not_held(address, use.held_files, blockers);
  if (facts.in_memory && destination.directory())
    facts.free_bytes = std::min(facts.free_bytes, spare_memory(::getpid()));
  if (!facts.blockers.empty() || facts.free_bytes >= bytes) return facts;

  // How well the job compresses is not known yet. It is worth a try if a failure can be undone,
  // which needs room in memory for what does not fit.
  const std::string shortage = fmt::format("{} has {} free, and the job holds {}", address,
                                           format_size(facts.free_bytes), format_size(bytes));
  const std::uint64_t rescue = facts.in_memory ? 0 : facts.free_bytes;
  const bool worth_a_try = destination.directory() ? rescue + context.memory_budget() >= bytes
                                                   : facts.free_bytes >= bytes / kBestRatio;
  if (facts.free_bytes >= kMiB && worth_a_try) {
    log::note(shortage + "; it fits only if it compresses");
  } else {
    blockers.add(
        {0, shortage, "Free some space there, or choose another destination.", ErrorId::kNoSpace});
  }
  return facts;
}

Compression compression_for(Compression chosen, const DestinationFacts& destination,
                            std::uint64_t bytes) {
  const bool tight = destination.free_bytes < bytes + bytes / 16;
  return chosen == Compression::kAuto && tight ? Compression::kAlways : chosen;
}

}  // namespace ckpt
