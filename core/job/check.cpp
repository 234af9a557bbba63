#include "core/job/check.h"

#include "core/job/capture.h"
#include "core/job/destination.h"
#include "core/job/dumpable.h"
#include "core/criu/run.h"

namespace ckpt {

void check(const Context& context, const CheckRequest& request) {
  Blockers blockers;
  check_privileges(true, blockers);
  std::optional<CriuProgram> criu;
  blockers.attempt([&] { check_criu_works(criu.emplace(find_criu(context.settings.criu))); });
  std::uint64_t bytes = 0;
  if (request.pid) {
    context.report.pid = request.pid;
    blockers.attempt([&] {
      Survey survey = survey_tree(*request.pid);
      survey_gpu_use(survey, blockers);
      check_dumpable(survey, blockers);
      if (context.settings.engine == Engine::kDriver) {
        check_room_in_ram(survey, kUseStreamEngine, blockers);
      }
      bytes = survey.gpu_bytes() + survey.host_bytes();
      if (criu) check_criu_suits(*criu, survey);
      if (request.target != nullptr && survey.cuda_is_known) {
        blockers.add(request.target->check(describe_running_job(context, survey), request.arrival));
      }
    });
  }
  if (request.target != nullptr) {
    check_destination(context, *request.target->place(arriving_snapshot(random_id()), ""), false,
                      bytes, blockers);
  }
  if (request.destination != nullptr) {
    const DestinationFacts facts =
        check_destination(context, *request.destination, false, bytes, blockers);
    if (request.pid)
      check_not_held(*request.destination, facts, process_tree(*request.pid), blockers);
  }
  if (request.source != nullptr) {
    blockers.attempt([&] {
      const Snapshot snapshot = request.source->open(Trust::kMustBeOurs);
      Blockers own;
      const Placement placement =
          plan_placement(snapshot, request.restore.placement, context.settings.gpus, own);
      blockers.add(own.empty() ? placement.shortages(snapshot.manifest, {}) : own.list());
      check_outputs(snapshot.manifest, request.restore, blockers);
    });
  }
  blockers.throw_if_any();
}

}  // namespace ckpt
