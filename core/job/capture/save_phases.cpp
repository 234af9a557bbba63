#include "core/job/capture/save_phases.h"

#include <fmt/core.h>

#include <csignal>

#include "core/base/log.h"
#include "core/job/capture/suspended_gpus.h"
#include "core/job/journal/rollback.h"
#include "core/job/journal/signals.h"
#include "core/job/migration/precopy.h"
#include "core/job/preflight/destination.h"

namespace ckpt {

Save::Save(const Context& context, CheckedJob job, SavePlan plan)
    : context_(context),
      job_(std::move(job)),
      plan_(std::move(plan)),
      bytes_(job_.survey.total_bytes()),
      compression_(compression_for(context.tuning.compression, job_.destination, bytes_)),
      scope_(context.capture_scope(plan_.capture, plan_.destination.directory())),
      journal_{.state = JobState::kPausing,
               .root = job_.survey.processes.at(0).pid,
               .processes = job_.survey.processes,
               .cuda = job_.survey.cuda,
               .id = plan_.id,
               .destination = scope_.destination.value_or(""),
               .remote = scope_.destination ? "" : plan_.destination.address(),
               .peer = plan_.peer} {
  captures_.emplace().add(all_kinds(), &kinds::Kind::capture, scope_);
  if (const std::optional<Journal>& suspension = job_.survey.suspension) {
    journal_.namespace_tag = suspension->namespace_tag;  // so that it takes that one's place
    journal_.source = suspension->source;
    journal_.suspension = suspension->disposable ? suspension->id : "";
    gpu_ = std::make_unique<SuspendedGpus>(context, job_.survey, journal_);
  } else {
    gpu_ = std::make_unique<GpuPause>(context, job_.survey, journal_);
  }
  staging_ = Staging::plan(context, job_.survey, gpu_->engine(),
                           {.id = plan_.id,
                            .is_directory = scope_.destination.has_value(),
                            .is_in_memory = job_.destination.in_memory,
                            .is_leaving = plan_.is_leaving,
                            .with_precopy = plan_.with_precopy});
  journal_.spool = staging_.spool;
}

void Save::begin() {
  begin_command(context_, journal_);
  context_.monitor().begin_phase("prepare", "ckpt");
  CreateOptions create = plan_.create;
  if (create.arriving_bytes > 0 && gpu_->engine().image().can_stream()) {
    const std::uint64_t gpu_bytes = job_.survey.gpu_bytes();
    create.arriving_gpu_bytes = gpu_bytes + (plan_.with_precopy ? precopy_bytes_max(gpu_bytes) : 0);
  }
  route_ = open_route(context_, journal_, plan_.destination,
                      {create, compression_, plan_.is_leaving, plan_.before_commit});
  route_->gpu_store().check_reusable();
}

void Save::arm() {
  gpu_->arm({.store = &route_->gpu_store(),
             .snapshot_id = journal_.id,
             .spare_cores = plan_.is_leaving && !journal_.remote.empty(),
             .late_store = plan_.is_leaving ? nullptr : &route_->late_store(),
             .late_ram_bytes = staging_.pinned_bytes,
             .compress = compression_ != Compression::kNever,
             .vote = plan_.vote});
}

void Save::precopy(MigrationTarget& target, const Arrival& arrival) {
  begin();
  arm();
  send_ahead(context_, job_.survey, gpu_->engine(), *route_, target, arrival);
  refresh_processes(context_, job_.survey);
  job_.survey.resources = survey_resources(job_.survey.pids());
}

void Save::prepare() {
  if (!plan_.with_precopy) begin();
  // First, so that CRIU starts up beside the rest.
  dump_.emplace(context_, job_.survey, journal_, plan_.with_trial, staging_.host);
  captures_->each(&Capture::prepare, job_.survey.resources, route_->late_store());
  if (!plan_.with_precopy) arm();
  dump_->wait_until_ready();
}

void Save::pause() {
  captures_->each(&Capture::before_pause, job_.survey.resources);
  context_.monitor().expect(
      route_->traffic(job_.survey.gpu_bytes(), minus_or_zero(bytes_, staging_.host.bytes)));
  gpu_->lock();
  gpu_streams_ = gpu_->checkpoint();
}

void Save::capture() {
  manifest_ = dump_->capture(*route_, *captures_, std::move(gpu_streams_));
  manifest_.labels = plan_.labels;
  manifest_.suspension = journal_.suspension;
}

void Save::release() {
  dump_->release();
  captures_->each(&Capture::release);
  not_running_ = gpu_->restore(route_->landed(), manifest_.streams);
  dump_->store_late();
}

void Save::hold() {
  context_.journals.advance(journal_, JobState::kStopped);
  stop(context_.cancellation());
  dump_->store_late();
}

void Save::stop(const Cancellation& cancellation) {
  if (std::exchange(is_stopped_, true)) return;
  stop_processes(
      journal_.processes, [&] { dump_->release(); }, cancellation);
}

void Save::commit() {
  gpu_->finish_streams();
  route_->commit(manifest_);
  if (!not_running_) return;
  // The snapshot is all the more valuable if the job did not come back, so the error names it.
  const Error error(not_running_->outcome(),
                    fmt::format("{}; the snapshot {} is complete", not_running_->what(),
                                plan_.destination.address()),
                    not_running_->remedy(), not_running_->id());
  // After a death the rollback follows, to release the survivors.
  throw error.outcome() == Outcome::kRefused ? as_paused(error, journal_) : error;
}

void Save::kill() {
  context_.monitor().begin_phase("stop", "ckpt");
  try {
    context_.journals.advance(journal_, JobState::kEnding);
    if (journal_.processes.size() > 1) {
      stop(Cancellation());
      end_descendants(journal_.processes);
    }
  } catch (const Error& error) {
    log::detail(error.what());  // the snapshot is durable, so there is nothing left to protect
  }
  signal_all(journal_.processes, SIGKILL);
  has_killed_ = true;
  gpu_->report_pause();
}

void Save::close() {
  let_go();
  if (!has_killed_ && job_.survey.suspension)
    return context_.journals.revert(journal_, *job_.survey.suspension, context_.drafts);
  if (!has_killed_) return context_.journals.close(journal_, context_.drafts);
  end_job(context_, journal_);
  captures_->each(&Capture::after_end);
}

Journal Save::freeze() {
  context_.journals.advance(journal_, JobState::kStopped);
  stop(context_.cancellation());
  freeze_job(context_, journal_);
  context_.cancellation().throw_if_requested();
  gpu_->report_pause();
  context_.journals.advance(journal_, JobState::kCommitted);
  captures_.reset();
  let_go();
  return journal_;
}

// CRIU and the engine write to the route's stores until they are gone.
void Save::let_go() {
  dump_.reset();
  gpu_.reset();
  route_.reset();
}

Error Save::abort(const Error& cause) {
  captures_.reset();
  let_go();
  if (!job_.survey.suspension || journal_.state != JobState::kPausing)
    return abort_after(cause, context_, journal_);
  wait_until_gone({journal_.criu}, "CRIU to let go of the job", Cancellation());
  close();
  const bool says_all = cause.outcome() == Outcome::kRefused || cause.outcome() == Outcome::kDied;
  return says_all ? cause : cause.as(Outcome::kUndone);
}

}  // namespace ckpt
