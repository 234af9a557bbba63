#include "core/job/verbs/check.h"

#include "core/job/preflight/host_checks.h"
#include "core/job/rebuild/site.h"
#include "core/job/verbs/migrate.h"

namespace ckpt {

void check(const Context& context, const CheckSubjects& subjects, CheckOptions options) {
  Blockers blockers = context.blockers();
  check_privileges(context, true, blockers);
  blockers.attempt([&] { context.criu.check_kernel(); });

  options.stop = true;
  const auto check_departure = [&](Survey survey) {
    subjects.target
        ? check_migration(context, survey, *subjects.target, new_arrival(context, options.restore),
                          blockers)
        : check_save(context, survey, subjects.destination, options.replace, options, blockers);
  };
  if (options.pid != 0) context.report.pid = options.pid;
  // A job that cannot even be looked at must not hide what is wrong with its destination.
  if (options.pid == 0 || !blockers.attempt([&] { check_departure(survey_tree(options.pid)); }))
    check_departure({});

  if (subjects.source) {
    blockers.attempt([&] {
      Snapshot snapshot = subjects.source->open(Trust::kMustBeOurs);
      const auto site = make_site(context, snapshot, options.restore, ThisHost());
      blockers.add(site->check(blockers).shortages());
    });
  }
  blockers.throw_if_any();
}

}  // namespace ckpt
