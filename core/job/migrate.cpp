#include "core/job/migrate.h"

#include <fmt/core.h>

#include "core/base/scope_exit.h"
#include "core/job/destination.h"
#include "core/job/hand_over.h"
#include "core/job/pause.h"
#include "core/job/save.h"
#include "core/job/shipment.h"

namespace ckpt {

namespace {

class Migration {
 public:
  Migration(const Context& context, const MigrateRequest& request)
      : context_(context),
        request_(request),
        arrival_(request.arrival),
        peer_(context.reach_peer(request.target)) {
    arrival_.id = random_id();
    place_ = peer_->place(arriving_snapshot(arrival_.id),
                          request.precopy ? precopy_snapshot(arrival_.id) : "");
  }

  void run() {
    look_at_both_ends();
    ScopeExit discard_precopy([&] {
      if (request_.precopy) forget_migration(context_, request_.target, arrival_.id);
    });
    if (request_.precopy) precopy();

    Journal& journal = capture_->begin(arrival_.id);
    journal.peer = request_.target;
    journal.remote = place_->name();
    journal.spool = capture_->require_spool(true);
    discard_precopy.dismiss();
    run_or_roll_back(context_, journal, [&] { move_frozen_copy(journal); });

    context_.monitor().begin_phase("hand_over", "ckpt");
    if (!conclude_migration(context_, journal, *peer_)) {
      throw Error(Outcome::kUndone, "the job did not start at " + request_.target.name(),
                  "See that server's log. The job runs on here.");
    }
  }

 private:
  void look_at_both_ends() {
    Blockers blockers;
    capture_.emplace(context_, request_.pid, blockers);
    blockers.attempt([&] {
      blockers.add(peer_->check(describe_running_job(context_, capture_->survey()), arrival_));
      facts_ = check_destination(context_, *place_, false, capture_->expected_bytes(), blockers);
    });
    blockers.throw_if_any();
  }

  // The peer then has most chunks, and the migration sends only the others.
  void precopy() {
    capture_.reset();
    save(context_, {request_.pid, *peer_->place(precopy_snapshot(arrival_.id), "")});
    context_.report.precopy_paused_seconds = std::exchange(context_.report.paused_seconds, {});
    look_at_both_ends();
  }

  // Ends with COMMIT. Until then the target's copy can never start, so any failure is undone.
  void move_frozen_copy(Journal& journal) {
    Shipment shipment(context_, *capture_, place_->create(false),
                      compression_for(context_, facts_, capture_->expected_bytes()), true);
    shipment.deliver();

    context_.monitor().begin_phase("remote_restore", "peer");
    peer_->prepare(arrival_);
    shipment.job().stop();
    throw_if_interrupted();
    shipment.job().report_pause();
    Journal committed = journal;
    committed.step = Journal::Step::kCommitted;
    committed.write();
    journal = committed;
  }

  const Context& context_;
  const MigrateRequest& request_;
  Arrival arrival_;
  std::unique_ptr<Peer> peer_;
  std::unique_ptr<SnapshotRef> place_;
  std::optional<Capture> capture_;
  DestinationFacts facts_;
};

}  // namespace

void migrate(const Context& context, const MigrateRequest& request) {
  Migration(context, request).run();
}

}  // namespace ckpt
