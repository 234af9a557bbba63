#include "core/job/verbs/check.h"

#include "core/job/capture/trial.h"
#include "core/job/preflight/destination.h"
#include "core/job/preflight/host_checks.h"
#include "core/job/preflight/restore_checks.h"
#include "core/job/preflight/save_checks.h"
#include "core/process/saved_files/capture.h"

namespace ckpt {

void check(const Context& context, const CheckOptions& options) {
  Blockers blockers = context.blockers();
  check_privileges(context, true, blockers);
  blockers.attempt([&] { context.criu.check_kernel(); });

  Survey survey;
  if (options.pid) {
    context.report.pid = options.pid;
    blockers.attempt([&] {
      survey = survey_tree(*options.pid);
      check_job(context, survey, options.engine, blockers);
      if (options.target) return;
      if (options.trial) check_trial(context, survey.resources, blockers);
      FileCapture(context.pipeline, options.files)
          .check(survey.resources,
                 options.destination != nullptr ? options.destination->directory() : std::nullopt,
                 blockers);
    });
  }
  if (options.target) {
    check_migration(context, survey, *options.target->migrations, options.arrival,
                    {options.target->snapshots, arriving_snapshot(random_id())}, blockers);
  }
  if (options.destination != nullptr) {
    check_destination(context, *options.destination,
                      {false, survey.total_bytes(), survey.resources.files}, blockers);
  }
  if (options.source != nullptr) {
    blockers.attempt([&] {
      const Snapshot snapshot = options.source->open(Trust::kMustBeOurs);
      blockers.add(
          check_restore(context, snapshot, options.site, options.gpus, blockers).shortages());
    });
  }
  blockers.throw_if_any();
}

}  // namespace ckpt
