// Resolves each verb's locations, and calls the core.

#include "core/base/log.h"
#include "core/job/verbs/copy.h"
#include "core/job/verbs/park.h"
#include "core/job/verbs/verify.h"
#include "core/store/parts.h"
#include "tools/service/arbitrate.h"
#include "tools/service/execute.h"
#include "tools/service/housekeeping.h"

namespace ckpt::service {
namespace {

// Runs `use` on the snapshot that `from` stands for, and notes in the result which that is.
void use_source(const Wiring& wiring, const Location& from,
                const std::function<void(const SnapshotRef&)>& use,
                const std::vector<std::uint64_t>& members = {}) {
  Result& result = wiring.result;
  const auto use_and_note = [&](const SnapshotRef& source) {
    wiring.report = {};
    use(source);
    result.location = result.source = source.address();
  };
  std::vector<PassedOver>& passed_over = result.passed_over.emplace();
  if (members.empty())
    return use_newest_whole(wiring.pipeline, wiring.places, from, passed_over, use_and_note);
  use_first_whole(wiring.pipeline, wiring.places.collect(from), members, passed_over, use_and_note);
}

PeerAddress address_of_peer(const Wiring& wiring, const Location& location) {
  return wiring.settings.credentials.applied_to(location.peer);
}

void save_once(const Wiring& wiring, const SaveJob& verb) {
  const std::string parent = verb.parent ? verb.parent->address() : "";
  if (verb.round) {
    const Collection series = wiring.places.collect(verb.to);
    const unsigned rank = verb.round->seat ? verb.round->seat->rank : 0;
    wiring.result.location =
        rank == 0 ? save_next(wiring, series, *verb.round, parent, verb)
                  : save_part(wiring, series, wiring.places.collect(place_of_parts(verb.to, rank)),
                              *verb.round, verb);
    return;
  }
  const SnapshotRef destination = wiring.places.resolve(verb.to);
  save(wiring, destination, {verb.replace, parent}, verb);
  wiring.result.location = destination.address();
}

void carry_out(const Wiring& wiring, const SaveJob& verb) {
  const bool is_to_pipe = verb.to.kind == Location::Kind::kPipe;
  if (verb.parent && (verb.to.kind == Location::Kind::kPeer || is_to_pipe)) {
    log::note(
        "--parent counts only for a directory or a bucket: a server finds parents by itself, and a "
        "stream has none");
  }
  Wiring frugal = wiring;
  frugal.may_store_late = false;
  // Nodes can only start again together.
  if (verb.round && verb.round->seat)
    return save_once(verb.round->seat->is_frugal ? frugal : wiring, verb);
  try {
    return save_once(wiring, verb);
  } catch (const Error& error) {
    // What a pipe has got cannot be taken back.
    if (error.id() != ErrorId::kMemoryRanShort || error.outcome() != Outcome::kUndone || is_to_pipe)
      throw;
  }
  log::note(
      "memory ran short, so the save starts again, and the job stays paused until its host "
      "memory is written");
  wiring.report = {};
  save_once(frugal, verb);
}

void carry_out(const Wiring& wiring, const CheckParent& verb) {
  wiring.result.checked = check_newest(wiring.pipeline, wiring.places.collect(verb.series));
}

void carry_out(const Wiring& wiring, const TendSeries& verb) {
  wiring.result.prospects = tend(wiring.places.collect(verb.series), verb.writer, verb.tending,
                                 wiring.blockers(), wiring.cancellation());
}

void carry_out(const Wiring& wiring, RestoreJob verb) {
  // A link that is being mended shows no progress.
  if (!verb.timeout)
    verb.timeout = std::max<Duration>(std::chrono::seconds(60), wiring.settings.peer_timeout);
  use_source(
      wiring, verb.from,
      [&](const SnapshotRef& source) {
        const auto run = [&] { restore(wiring, source, verb, verb.site); };
        wiring.cache != nullptr ? wiring.cache->with_copies(run) : run();
      },
      verb.members);
}

void carry_out(const Wiring& wiring, const SuspendJob& verb) {
  suspend(wiring, verb);
  wiring.result.location = verb.directory;
}

void carry_out(const Wiring& wiring, const ParkJob& verb) { park(wiring, verb.pid); }

void carry_out(const Wiring& wiring, const ResumeJob& verb) { resume(wiring, verb); }

void carry_out(const Wiring& wiring, const RecoverJob& verb) { recover(wiring, verb); }

void carry_out(const Wiring& wiring, const MigrateJob& verb) {
  migrate(wiring, address_of_peer(wiring, verb.to), verb);
}

void carry_out(const Wiring& wiring, const Check& verb) {
  CheckSubjects subjects;
  if (verb.to && verb.to->is_bare_peer()) {
    subjects.target = wiring.places.reach(address_of_peer(wiring, *verb.to));
  } else if (verb.to) {
    subjects.destination = wiring.places.resolve(*verb.to);
  }
  if (!verb.from) return check(wiring, subjects, verb);
  use_source(wiring, *verb.from, [&](const SnapshotRef& source) {
    subjects.source = source;
    check(wiring, subjects, verb);
  });
}

void carry_out(const Wiring& wiring, const Status& verb) {
  if (verb.pid == 0) {
    wiring.result.jobs = status_of_host(wiring);
    return;
  }
  wiring.report.pid = verb.pid;
  wiring.result.job = status(wiring, verb.pid);
}

void carry_out(const Wiring& wiring, const DriverCall& verb) {
  if (const auto* step = std::get_if<DriverStep>(&verb.action))
    return take_step(wiring, *step, verb);
  switch (std::get<DriverCall::Other>(verb.action)) {
    case DriverCall::Other::kToggle:
      return toggle(wiring, verb);
    case DriverCall::Other::kGetState:
      wiring.result.driver_state = driver_state_of(wiring, verb.pid);
      return;
    case DriverCall::Other::kGetThread:
      wiring.result.driver_thread =
          await_answer(wiring.gpus.driver_thread(verb.pid), wiring.cancellation());
  }
}

void carry_out(const Wiring& wiring, const Inspect& verb) {
  use_source(wiring, verb.from, [&](const SnapshotRef& source) {
    const Manifest& manifest =
        wiring.result.manifest.emplace(source.open(Trust::kAnyOwner).manifest);
    wiring.report = {manifest.processes[0].pid, manifest.engine};
    wiring.report.note_sizes(manifest);
  });
}

void carry_out(const Wiring& wiring, const Verify& verb) {
  wiring.monitor().begin_phase("verify", "storage");
  use_source(wiring, verb.from, [&](const SnapshotRef& source) { verify(wiring, source); });
  // An older snapshot that is whole must not hide the damage to a newer one.
  for (const PassedOver& newer : *wiring.result.passed_over) {
    if (newer.error.id() != ErrorId::kNoSnapshot) throw Error(newer.error);
  }
}

void carry_out(const Wiring& wiring, const Copy& verb) {
  Result& result = wiring.result;
  const SnapshotRef destination = wiring.places.resolve(verb.to);
  use_source(wiring, verb.from, [&](const SnapshotRef& source) {
    // What a pipe has been given of one snapshot cannot be taken back.
    if (verb.to.kind == Location::Kind::kPipe && !result.passed_over->empty())
      throw Error(result.passed_over->back().error);
    copy(wiring, source, destination, verb.replace);
  });
  result.location = destination.address();
}

void carry_out(const Wiring& wiring, const List& verb) { list_snapshots(wiring, verb); }

void carry_out(const Wiring& wiring, const Delete& verb) { delete_snapshots(wiring, verb); }

void carry_out(const Wiring& wiring, const Prune& verb) { prune_snapshots(wiring, verb); }

void carry_out(const Wiring& /*wiring*/, const Keygen& verb) { generate_key(verb.file); }

void carry_out(const Wiring& wiring, const Serve& verb) { serve(wiring, verb); }

void carry_out(const Wiring& wiring, const Arbitrate& verb) {
  arbitrate(verb, wiring.settings, wiring.cancellation());
}

}  // namespace

void dispatch(const Wiring& wiring, const Verb& verb) {
  std::visit([&](const auto& one) { carry_out(wiring, one); }, verb);
}

}  // namespace ckpt::service
