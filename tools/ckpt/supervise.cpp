#include "tools/ckpt/supervise.h"

#include <sysexits.h>

#include "core/base/log.h"
#include "core/base/scope_exit.h"
#include "core/job/group/address_book.h"
#include "core/job/preflight/survey.h"
#include "core/os/fence.h"
#include "tools/ckpt/program.h"
#include "tools/service/supervision/host_crew.h"
#include "tools/service/supervision/node_network.h"
#include "tools/service/supervision/signal_bell.h"

namespace ckpt {
namespace {

using supervisor::Ending;

void validate_round(const Invocation& invocation) {
  service::Request request = invocation.request;
  std::get<service::SaveJob>(request.verb).round = Round{.keep = invocation.series.value().keep};
  request.validate();
}

service::HostCrew crew_for(service::Children& children, const Invocation& invocation,
                           unsigned rank = 0) {
  return {children,
          std::get<service::SaveJob>(invocation.request.verb),
          invocation.request.settings,
          [output = invocation.output](const service::Verb& verb, const service::Result& result) {
            print(verb, result, output);
          },
          nullptr,
          rank};
}

void report_ending(const Ending& ending, const Output& output) {
  if (ending.error && !ending.is_reported) print({}, {.error = ending.error}, output);
}

Ending supervise_command(const Supervision& supervision, service::Command command) {
  service::Children children;
  service::ChildJob job(children, std::move(command), supervision.notice);
  service::SignalBell bell(children, supervision.notice, &job);
  const supervisor::Plan& plan = supervision.saves.series.value();
  const unsigned rank = supervision.membership ? supervision.membership->application.rank : 0;
  service::HostCrew crew = crew_for(children, supervision.saves, rank);
  if (!supervision.membership) return supervisor::supervise(plan, crew, bell, job);

  // The first save may be hours away.
  { const Fence trial; }
  const ScopeExit sweep(sweep_address_books);
  const service::Request& request = supervision.saves.request;
  service::NodeNetwork network(std::get<service::SaveJob>(request.verb).to, request.settings);
  const group::Node node{plan, *supervision.membership, network, crew, bell, job};
  return group::take_part(node);
}

int exit_code_of_run(const Ending& ending) {
  switch (ending.kind) {
    case Ending::Kind::kJobEnded:
      return ending.status;
    case Ending::Kind::kWasFinished:
      return 0;
    case Ending::Kind::kSavedAtNotice:
      return EX_TEMPFAIL;
    case Ending::Kind::kNoLastSnapshot:
      return static_cast<int>(Outcome::kDied);
    case Ending::Kind::kQuit:
      return 128 + ending.call.signal;
    case Ending::Kind::kFailed:
      if (ending.error && ending.error->id() == ErrorId::kNodeLost) return EX_TEMPFAIL;
  }
  return kOwnFailureAsParent;
}

}  // namespace

int save_series(const Invocation& invocation) {
  validate_round(invocation);
  const auto& save = std::get<service::SaveJob>(invocation.request.verb);
  service::Children children;
  service::SignalBell bell(children, save.stop ? SIGTERM : 0, nullptr);
  const ProcessId job = survey_tree(save.pid).processes[0];
  log::show_times();
  service::HostCrew crew = crew_for(children, invocation);
  const Ending ending = supervisor::attend(invocation.series.value(), crew, bell, job);
  report_ending(ending, invocation.output);
  return service::Result{.error = ending.error}.exit_code();
}

int keep_alive(const Supervision& supervision, const std::function<service::Command()>& prepare) {
  validate_round(supervision.saves);
  supervision.saves.set_log_level();
  log::show_times();
  Ending ending;
  try {
    Supervision complete = supervision;
    complete.saves.request.apply_environment();
    ending = supervise_command(complete, prepare());
  } catch (...) {
    ending.error = current_error();
  }
  report_ending(ending, supervision.saves.output);
  return exit_code_of_run(ending);
}

}  // namespace ckpt
