#include "core/job/verbs/round.h"

#include <fmt/core.h>
#include <unistd.h>

#include <ranges>

#include "core/base/ranges.h"
#include "core/job/group/other_nodes.h"
#include "core/job/verbs/retention.h"
#include "core/job/verbs/round_save.h"
#include "core/os/host.h"
#include "core/resources/identity/identity.h"
#include "core/store/parts.h"

namespace ckpt {
namespace {

// In nanoseconds since 1970.
std::uint64_t start_of(ProcessId process) {
  constexpr std::uint64_t kSecond = 1'000'000'000;
  timespec uptime{};
  ::clock_gettime(CLOCK_BOOTTIME, &uptime);
  const std::uint64_t boot = wall_time() - static_cast<std::uint64_t>(uptime.tv_sec) * kSecond -
                             static_cast<std::uint64_t>(uptime.tv_nsec);
  return boot + process.start_time * (kSecond / static_cast<std::uint64_t>(::sysconf(_SC_CLK_TCK)));
}

bool is_in_past_of(ProcessId job, const Descent& descent, const Manifest& manifest) {
  if (!manifest.descent.empty())
    return std::ranges::count(descent.lives, manifest.descent.back()) > 0;
  // The first releases noted no descent. The job is then this one restored, or this very one.
  const ProcessInfo& top = manifest.processes[0];
  return manifest.id == descent.snapshot ||
         (top.pid == inner_id(job.pid) && top.command == command_of(job.pid) &&
          manifest.host.name == describe_host().name &&
          (manifest.frozen == 0 || start_of(job) <= manifest.frozen));
}

void warn_that_older_stay(const Context& context, const Error& error) {
  context.blockers().add({0, fmt::format("older snapshots stay: {}", error.what()), error.remedy(),
                          error.id(), Blocker::Weight::kWarns});
}

// How a job stands to a series that this command has not yet written.
struct Kinship {
  bool is_stranger = false;
  std::optional<std::uint64_t> last_whole;  ///< A snapshot with a process that has gone since.
};

Kinship kinship_of(ProcessId job, const Collection& series, std::vector<std::uint64_t> numbers,
                   const SeriesRecord& record) {
  std::erase_if(numbers, [&](std::uint64_t number) { return number < record.first; });
  const Descent descent = descent_of(job.pid);
  const std::vector<pid_t> present = transformed(process_tree(job.pid), inner_id);
  const auto has_gone = [&](const ProcessInfo& one) {
    return std::ranges::count(present, one.pid) == 0;
  };
  Kinship kinship;
  for (const std::uint64_t number : std::views::reverse(numbers)) {
    const std::optional<Manifest> manifest = manifest_if_whole(series.member(number));
    if (!manifest) continue;
    if (is_in_past_of(job, descent, *manifest)) {
      return {.last_whole = std::ranges::any_of(manifest->processes, has_gone)
                                ? std::optional(number)
                                : std::nullopt};
    }
    kinship.is_stranger = true;
  }
  return kinship;
}

class RoundOfSeries {
 public:
  RoundOfSeries(const Context& context, const Collection& series, const Round& round)
      : context_(context), series_(series), round_(round), next_(next_in(series)) {}

  /// Takes the lease, and says in it whether this is to be the writer's last round.
  void open(bool is_last) {
    if (!round_.writer.has_begun) refuse_unless_writable(next_);
    const auto renew = [&](SeriesRecord& record) { record.lease->is_ending = is_last; };
    record_ = ledger_.take(renew);
    // Until now another writer may have added to it.
    if (!round_.writer.has_begun) next_ = next_in(series_);
    numbers_ = series_.numbers_in(next_.earlier);
    const SeriesRecord found = record_;
    record_.keep_only(series_.numbers_in(next_.listed));
    if (record_.text() != found.text()) {
      record_ = ledger_.take(
          [&](SeriesRecord& record) { record.keep_only(series_.numbers_in(next_.listed)); });
    }
    if (!round_.writer.has_begun) check_descent();
  }

  void save(const std::string& first_parent, const SaveOptions& options, Company& company) {
    save_round(context_, round_,
               {next_.snapshot, parent(first_parent), [this] { ledger_.confirm(); }}, options,
               company);
  }

  /// The snapshot is committed by now, so a failure is only a warning.
  void close() {
    try {
      if (!round_.writer.has_begun) record_ = ledger_.take([this](SeriesRecord& r) { begin(r); });
      // The supervisor pins it for good.
      if (round_.link->may_lack_a_process() && !numbers_.empty())
        record_.pinned.push_back(numbers_.back());
      housekeeper_for(context_).prune({series_, next_.earlier, record_},
                                      {.newest = round_.keep - 1});
    } catch (const Error& error) {
      warn_that_older_stay(context_, error);
    }
  }

  std::string address() const { return next_.snapshot.address(); }

 private:
  // Another job's snapshots would soon be all that the series has.
  void check_descent() {
    try {
      kinship_ = kinship_of(round_.job, series_, numbers_, record_);
    } catch (const Error& error) {
      const bool is_of_key =
          error.id() == ErrorId::kWrongKey || error.id() == ErrorId::kKeyNeeded ||
          error.id() == ErrorId::kNotEncrypted || error.id() == ErrorId::kRenamed;
      if (!round_.writer.overrides || !is_of_key) throw;
      kinship_.is_stranger = true;
    }
    if (!kinship_.is_stranger || round_.writer.overrides || !is_viable(round_.job)) return;
    throw Error({{round_.job.pid,
                  fmt::format("the series {} is of another job: process {} is not the one that "
                              "it saved, and was not restored from it",
                              series_.address(), round_.job.pid),
                  "Restore the job from the series, or choose another destination. To give up the "
                  "job that the series has, add --force.",
                  ErrorId::kWrongJob}});
  }

  void begin(SeriesRecord& record) const {
    if (kinship_.is_stranger || numbers_.empty())
      record.start_anew(number_in_series(next_.snapshot.name));
    record.writer = round_.writer.id;
    record.is_finished = false;
    if (kinship_.last_whole) record.pin(*kinship_.last_whole);
  }

  std::string parent(const std::string& first_parent) const {
    if (round_.is_hurried && next_.snapshot.directory() && round_.checked.empty()) return "";
    return numbers_.empty() ? first_parent : series_.member(numbers_.back()).address();
  }

  const Context& context_;
  const Collection& series_;
  const Round& round_;
  const Ledger ledger_{series_, round_.writer, context_.cancellation()};
  NextInSeries next_;
  std::vector<std::uint64_t> numbers_;  // of next_.earlier
  SeriesRecord record_;
  Kinship kinship_;
};

// No snapshot of node 0's names it, since that number is free. But a node from an earlier start may
// wake up long after it was told so.
void remove_leftover(Housekeeper& housekeeper, const Collection& series, const Collection& parts,
                     std::uint64_t number) {
  if (!series.member(number).listings().empty()) return;
  for (const Listing& leftover : parts.member(number).listings())
    housekeeper.remove(*parts.repository(), leftover);
}

}  // namespace

std::string save_part(const Context& context, const Collection& series, const Collection& parts,
                      const Round& round, const SaveOptions& options) {
  context.report.pid = options.pid;
  context.monitor().begin_phase("preflight", "ckpt");
  OtherNodes others(context, round.seat.value());
  const std::vector<Listing> listed = parts.list();
  const std::uint64_t number = others.share_number(0);
  Housekeeper housekeeper = housekeeper_for(context);
  RoundTarget target{parts.member(number)};
  for (const Listing& earlier : parts.series_in(listed)) {
    const std::uint64_t its_number = number_in_series(earlier.name);
    if (its_number == number) remove_leftover(housekeeper, series, parts, number);
    if (its_number < number && earlier.problem.empty())
      target.parent = parts.member(its_number).address();
  }
  save_round(context, round, target, options, others);
  try {
    others.share_pruning();
    const std::vector<std::uint64_t> used = series.numbers_in(series.list());
    // A shared directory may show this host an old listing.
    if (std::ranges::binary_search(used, number))
      remove_unused_parts(housekeeper, used, parts, number);
  } catch (const Error& error) {
    warn_that_older_stay(context, error);
  }
  return target.snapshot.address();
}

std::string save_next(const Context& context, const Collection& series, const Round& round,
                      const std::string& first_parent, const SaveOptions& options) {
  context.report.pid = options.pid;
  context.monitor().begin_phase("preflight", "ckpt");
  RoundOfSeries next(context, series, round);
  next.open(options.stop);
  if (!round.seat) {
    Company none;
    next.save(first_parent, options, none);
    next.close();
    return next.address();
  }
  OtherNodes others(context, *round.seat);
  others.share_number(number_in_series(next.address()));
  next.save(first_parent, options, others);
  next.close();
  others.share_pruning();
  return next.address();
}

}  // namespace ckpt
