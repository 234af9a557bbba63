#include "core/job/verbs/save.h"

#include "core/job/capture/save_phases.h"
#include "core/job/preflight/destination.h"
#include "core/job/preflight/far_ranks.h"
#include "core/job/preflight/host_checks.h"
#include "core/job/preflight/save_checks.h"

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
    if (!survey.has_other_nodes && !options.capture.keep_connections)
      check_no_far_ranks(survey.resources, blockers);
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

SavePlan plan_of(const SnapshotRef& destination, const CreateOptions& create,
                 const SaveOptions& options) {
  return {.destination = destination,
          .create = create,
          .capture = options.capture,
          .labels = options.labels,
          .is_leaving = options.stop,
          .with_trial = options.stop && !options.skips_trial};
}

CheckedJob checked_for(const Context& context, CheckedJob job, const SavePlan& plan,
                       const SaveOptions& options) {
  if (const auto directory = plan.destination.directory()) context.drafts.sweep_beside(*directory);
  Blockers blockers = context.blockers();
  job.destination =
      check_save(context, job.survey, plan.destination, plan.create.replace, options, blockers);
  blockers.throw_if_any();
  return job;
}

void save(const Context& context, const SnapshotRef& destination, const CreateOptions& create,
          const SaveOptions& options) {
  auto [lock, survey] = lock_running_job(context, options.pid, true);
  const SavePlan plan = plan_of(destination, create, options);
  Save phases(context, checked_for(context, {std::move(lock), std::move(survey)}, plan, options),
              plan);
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

}  // namespace ckpt
