#include "core/store/tending.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/base/log.h"
#include "core/store/series.h"

namespace ckpt {
namespace {

// A script's process has its interpreter first, and then the script by its whole path.
bool may_have_started(const std::vector<std::string>& command, const ProcessInfo& process) {
  const std::vector<std::string>& words = process.command;
  if (words.size() < command.size()) return false;
  const auto program = words.end() - std::ssize(command);
  return Path(*program).filename() == Path(command.at(0)).filename() &&
         std::equal(program + 1, words.end(), command.begin() + 1);
}

class Tender {
 public:
  Tender(const Collection& series, const Writer& writer, Blockers blockers,
         const Cancellation& cancellation)
      : series_(series),
        writer_(writer),
        blockers_(std::move(blockers)),
        ledger_(series, writer, cancellation) {}

  Prospects operator()(const Renewal& /*renewal*/) const {
    ledger_.renew();
    return {};
  }

  Prospects operator()(const Inquiry& /*inquiry*/) const {
    const StoredRecord stored = read_record(series_);
    // With --fresh, node 0 is about to replace it.
    if (stored.doubt && writer_.overrides) return {};
    if (stored.doubt) throw Error(*stored.doubt);
    return {.is_finished = stored.record.is_finished,
            .invitation = stored.record.lease.value_or(Lease()).invitation};
  }

  Prospects operator()(const Opening& opening) {
    refuse_unless_writable(next_in(series_));
    const SeriesRecord record = ledger_.take();
    refuse_if_running(record.job);
    if (opening.is_fresh) return {.writer = record.writer};
    // Only now is it sure that no more will come.
    const std::vector<std::uint64_t> numbers = series_.numbers_in(series_.list());
    Prospects prospects{record.is_finished, record.candidates_among(numbers), record.writer};
    if (!prospects.is_finished && prospects.candidates.empty()) return prospects;
    if (!is_of(opening.command, record, prospects.candidates)) {
      blockers_.add({0, fmt::format("the series {} is of another command", series_.address()),
                     "Choose another location, or add --fresh to give up the job that it has.",
                     ErrorId::kWrongJob, Blocker::Weight::kDiffers});
      blockers_.throw_if_any();
    }
    for (const std::uint64_t number : numbers) {
      if (prospects.is_finished || number <= prospects.candidates[0]) continue;
      log::note(
          fmt::format("passed over {}: it is damaged, or the job has crashed from it {} times",
                      series_.member(number).address(), record.crashes_from(number)));
    }
    return prospects;
  }

  Prospects operator()(const Beginning& beginning) const {
    const std::vector<std::uint64_t> numbers = series_.numbers_in(series_.list());
    ledger_.take([&](SeriesRecord& record) {
      // An earlier listing may have missed them.
      if (!beginning.origin && !writer_.overrides && !record.candidates_among(numbers).empty()) {
        throw Error(Outcome::kRefused,
                    fmt::format("the series {} has snapshots after all", series_.address()),
                    "Run the command again, and it continues the job.", ErrorId::kReplaced);
      }
      if (!beginning.origin) record.start_anew(numbers.empty() ? 0 : numbers.back() + 1);
      record.writer = writer_.id;
      record.job.reset();  // or the last writer would take it that we save its copy
      record.command = digest_of_command(beginning.command);
      // The deaths that came after the job's snapshot have now not happened.
      std::erase_if(record.pinned, [&](std::uint64_t one) { return one >= beginning.origin; });
      for (const std::uint64_t one : beginning.damaged)
        record.add_crashes(one, SeriesRecord::kCrashesMax);
    });
    return {};
  }

  Prospects operator()(const Closing& closing) const {
    const auto note_end = [&](SeriesRecord& record) {
      record.is_finished |= closing.is_finished;
      if (closing.crashed_from) record.add_crashes(*closing.crashed_from, 1);
    };
    // That the job has finished must be noted even if a rival has had the lease meanwhile.
    if (closing.is_finished) {
      ledger_.take([&](SeriesRecord& record) {
        note_end(record);
        record.writer = writer_.id;
        record.lease.reset();
      });
    } else {
      ledger_.release(note_end);
    }
    return {};
  }

 private:
  void refuse_if_running(const std::optional<Claim>& job) const {
    if (!job || !job->is_of_this_host() || job->has_lapsed()) return;
    const pid_t pid = job->processes.at(0).pid;
    throw Error(
        {{pid, fmt::format("the job of {} still runs, as process {}", series_.address(), pid),
          fmt::format("End it. Or go on saving it, with `ckpt save --pid {} --every`.", pid),
          ErrorId::kJobRunning}});
  }

  // A series that `save --every` began has no digest.
  bool is_of(const std::vector<std::string>& command, const SeriesRecord& record,
             const std::vector<std::uint64_t>& candidates) const {
    if (!record.command.empty()) return record.command == digest_of_command(command);
    for (const std::uint64_t number : candidates) {
      if (const std::optional<Manifest> manifest = manifest_if_whole(series_.member(number)))
        return std::ranges::any_of(manifest->processes, std::bind_front(may_have_started, command));
    }
    return true;  // the restore will say what is wrong with them
  }

  const Collection& series_;
  const Writer& writer_;
  Blockers blockers_;
  const Ledger ledger_;
};

}  // namespace

Prospects tend(const Collection& series, const Writer& writer, const Tending& tending,
               Blockers blockers, const Cancellation& cancellation) {
  return std::visit(Tender(series, writer, std::move(blockers), cancellation), tending);
}

}  // namespace ckpt
