#include "core/job/verbs/save.h"

#include <fmt/core.h>

#include "core/job/capture/save_phases.h"
#include "core/job/preflight/destination.h"
#include "core/job/preflight/host_checks.h"
#include "core/job/preflight/save_checks.h"
#include "core/job/verbs/retention.h"

namespace ckpt {

DestinationFacts check_save(const Context& context, Survey& survey,
                            const std::optional<SnapshotRef>& destination, bool replace,
                            const SaveOptions& options, Blockers& blockers) {
  std::uint64_t suspended_bytes = 0;
  if (!survey.processes.empty()) {
    const pid_t root = survey.processes[0].pid;
    if (const auto journal = context.journals.find(root);
        journal && journal->root == root && journal->state == JobState::kSuspended) {
      survey.suspension = journal;
      if (journal->disposable)
        suspended_bytes = sum_of(journal->cuda, &CudaProcess::image_bytes_estimate);
    }
    check_job(context, survey, blockers);
    if (!options.skips_trial && (options.stop || options.stops_later))
      check_trial(context, survey.resources, blockers);
    const CaptureScope scope = context.capture_scope(
        options.capture, destination ? destination->directory() : std::nullopt);
    Shares<Capture> captures;
    captures.add(all_kinds(), &kinds::Kind::capture, scope);
    captures.each(&Capture::check, survey.resources, blockers);
  }
  if (!destination) return {};
  return check_destination(
      context, *destination,
      {replace, survey.total_bytes() + suspended_bytes, survey.resources.files}, blockers);
}

void save(const Context& context, const SnapshotRef& destination, const CreateOptions& create,
          const SaveOptions& options) {
  auto [lock, survey] = lock_running_job(context, options.pid, true);
  if (options.only_process && survey.processes[0] != options.only_process) {
    throw Error({{options.pid,
                  fmt::format("the job has ended, and another process has its PID {}", options.pid),
                  "Restore the job.", ErrorId::kNoProcess}});
  }
  if (const auto directory = destination.directory()) context.drafts.sweep_beside(*directory);
  Blockers blockers = context.blockers();
  const DestinationFacts facts =
      check_save(context, survey, destination, create.replace, options, blockers);
  blockers.throw_if_any();

  Save phases(context, {std::move(lock), std::move(survey), facts},
              {.destination = destination,
               .create = create,
               .capture = options.capture,
               .labels = options.labels,
               .is_leaving = options.stop,
               .with_trial = options.stop && !options.skips_trial});
  try {
    phases.prepare();
    phases.pause();
    phases.capture();
    if (!options.stop) phases.release();
    phases.commit();
    if (options.stop) phases.kill();
  } catch (...) {
    throw phases.abort(current_error());
  }
  phases.close();
}

std::string save_next(const Context& context, const Collection& series, const Round& round,
                      const std::string& first_parent, const SaveOptions& options) {
  Repository& repository = *series.repository();
  NextInSeries next = next_in(series);
  if (round.checks_job) refuse_another_job(next, options.pid);
  save(context, next.snapshot,
       {.parent =
            next.earlier.empty() ? first_parent : repository.address_of(next.earlier.back().name),
        .checked = round.checked},
       options);
  try {
    housekeeper_for(context).prune(repository, std::move(next.earlier), {.newest = round.keep - 1});
  } catch (const Error& error) {
    context.blockers().add({0, fmt::format("older snapshots stay: {}", error.what()),
                            error.remedy(), error.id(), Blocker::Weight::kWarns});
  }
  return next.snapshot.address();
}

}  // namespace ckpt
