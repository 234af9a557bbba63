#include "core/job/verbs/round.h"

#include <fmt/core.h>
#include <unistd.h>

#include <ranges>

#include "core/base/ranges.h"
#include "core/job/capture/save_phases.h"
#include "core/job/preflight/host_checks.h"
#include "core/job/verbs/retention.h"
#include "core/os/host.h"
#include "core/resources/identity/identity.h"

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

bool is_missing(const Path& path) { return ::access(path.c_str(), F_OK) != 0 && errno == ENOENT; }

// The snapshot would lack what the job has just made.
void refuse_if_made(const std::vector<Path>& unmade) {
  const auto made = std::ranges::find_if_not(unmade, is_missing);
  if (made == unmade.end()) return;
  throw Error(Outcome::kUndone, made->string() + " was made during the save",
              "Nothing is needed: the next save takes it.", ErrorId::kJobChanged);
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

  void save(const std::string& first_parent, SaveOptions options) {
    const std::vector<Path> unmade = leave_out_unmade(options.capture.files);
    auto [lock, survey] = lock_running_job(context_, options.pid, true);
    if (survey.processes[0] != round_.job) {
      throw Error(
          {{options.pid,
            fmt::format("the job has ended, and another process has its PID {}", options.pid),
            "Restore the job.", ErrorId::kNoProcess}});
    }
    SavePlan plan = plan_of(next_.snapshot,
                            {.parent = parent(first_parent), .checked = round_.checked}, options);
    plan.with_trial |= round_.may_be_last && !options.skips_trial;
    plan.before_commit = [this] { ledger_.confirm(); };
    Save phases(context_,
                checked_for(context_, {std::move(lock), std::move(survey)}, plan, options), plan);
    RoundLink& link = *round_.link;
    bool is_last = options.stop;
    try {
      phases.prepare();
      link.begin_pause();
      phases.pause();
      phases.capture();
      refuse_if_made(unmade);
      link.end_capture();
      if (!is_last) {
        is_last = round_.may_be_last && link.has_notice() && phases.can_hold();
        is_last ? phases.hold() : phases.release();
      }
      phases.commit();
      if (is_last) {
        link.note_end_of_job();
        phases.kill();
      }
    } catch (...) {
      throw phases.abort(current_error());
    }
    phases.close();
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
      context_.blockers().add({0, fmt::format("older snapshots stay: {}", error.what()),
                               error.remedy(), error.id(), Blocker::Weight::kWarns});
    }
  }

  std::string address() const { return next_.snapshot.address(); }

 private:
  std::vector<Path> leave_out_unmade(std::vector<Path>& files) const {
    std::vector<Path> unmade;
    if (round_.may_lack_files) std::ranges::copy_if(files, std::back_inserter(unmade), is_missing);
    for (const Path& path : unmade) {
      std::erase(files, path);
      context_.blockers().add({0, fmt::format("--files {} does not exist yet", path.string()),
                               "Check the path, if the job is not about to make it.",
                               ErrorId::kBadPath, Blocker::Weight::kWarns});
    }
    return unmade;
  }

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

}  // namespace

std::string save_next(const Context& context, const Collection& series, const Round& round,
                      const std::string& first_parent, const SaveOptions& options) {
  context.report.pid = options.pid;
  context.monitor().begin_phase("preflight", "ckpt");
  RoundOfSeries next(context, series, round);
  next.open(options.stop);
  next.save(first_parent, options);
  next.close();
  return next.address();
}

}  // namespace ckpt
