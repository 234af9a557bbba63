#include "core/job/save.h"

#include <fmt/core.h>

#include "core/base/log.h"
#include "core/job/destination.h"
#include "core/job/halt.h"
#include "core/job/pause.h"
#include "core/job/shipment.h"
#include "core/job/way_back.h"

namespace ckpt {

namespace {

class Save {
 public:
  Save(const Context& context, const SaveRequest& request)
      : context_(context), request_(request), capture_(context, request.pid, blockers_) {}

  void run() {
    facts_ = check_destination(context_, request_.destination, request_.replace,
                               capture_.expected_bytes(), blockers_);
    check_not_held(request_.destination, facts_, capture_.survey().pids(), blockers_);
    blockers_.throw_if_any();

    Journal& journal = capture_.begin(random_id());
    const std::optional<Path> directory = request_.destination.directory();
    if (!directory) {
      journal.remote = request_.destination.name();
      journal.spool = capture_.require_spool(request_.stop);
    } else {
      journal.destination = *directory;
      if (!request_.stop && !facts_.in_memory) journal.spool = choose_spool();
    }
    run_or_roll_back(context_, journal, [&] {
      !directory ? send(journal) : journal.spool.empty() ? write(journal) : write_behind(journal);
    });
    request_.stop ? end_job(context_.storage, journal) : journal.close(context_.storage);
  }

 private:
  Path choose_spool() const {
    if (const std::optional<Path> spool = capture_.find_fast_spool()) return *spool;
    log::note(
        fmt::format("the job stays paused while it is written: a spool of {} does not fit in "
                    "--spool within --host-mem",
                    format_size(capture_.expected_bytes())));
    return {};
  }

  Compression compression() const {
    return compression_for(context_, facts_, capture_.expected_bytes());
  }

  std::unique_ptr<SnapshotWriter> create_destination(const Journal& journal) const {
    auto writer = context_.storage.create(journal.destination, journal.id, request_.replace);
    if (request_.parent) writer->share_with({*request_.parent}, true);
    return writer;
  }

  // Straight into the directory.
  void write(const Journal& journal) {
    const std::unique_ptr<SnapshotWriter> writer = create_destination(journal);
    ChunkStore store(context_.pipeline, *writer, compression());
    FrozenJob job(context_, capture_, *writer, store, store);
    go_on_unless_stopping(job);
    job.commit(*writer, store);
    finish(journal, job);
  }

  // The job waits only for the spool.
  void write_behind(const Journal& journal) {
    const std::unique_ptr<SnapshotWriter> writer = create_destination(journal);
    const auto spool = context_.storage.create(journal.spool, journal.id, false);
    ChunkStore spooling(context_.pipeline, *spool, Compression::kNever);
    FrozenJob job(context_, capture_, *spool, spooling, spooling);
    go_on_unless_stopping(job);

    context_.monitor().begin_phase("write", "storage");
    context_.monitor().expect(job.manifest().raw_bytes());
    ChunkStore store(context_.pipeline, *writer, compression());
    store.copy_from(job.chunks());
    job.commit(*writer, store);
    finish(journal, job);
  }

  // To a peer or a pipe.
  void send(const Journal& journal) {
    Shipment shipment(context_, capture_, request_.destination.create(request_.replace),
                      compression(), request_.stop);
    go_on_unless_stopping(shipment.job());
    shipment.deliver();
    finish(journal, shipment.job());
  }

  void go_on_unless_stopping(FrozenJob& job) {
    if (!request_.stop) not_running_ = job.go_on();
  }

  // After the commit: the snapshot is all the more valuable if the job did not come back.
  void finish(const Journal& journal, FrozenJob& job) const {
    if (request_.stop) job.kill();
    if (!not_running_) return;
    // After a death the rollback follows, to release the survivors.
    const Error kept(not_running_->outcome(),
                     fmt::format("{}; the snapshot {} is complete", not_running_->what(),
                                 request_.destination.name()),
                     not_running_->remedy());
    throw kept.outcome() == Outcome::kRefused ? as_paused(kept, journal) : kept;
  }

  const Context& context_;
  const SaveRequest& request_;
  Blockers blockers_;
  Capture capture_;
  DestinationFacts facts_;
  std::optional<Error> not_running_;
};

}  // namespace

void save(const Context& context, const SaveRequest& request) { Save(context, request).run(); }

}  // namespace ckpt
