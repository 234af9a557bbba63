#include "core/job/rebuild/site.h"

#include <fmt/ranges.h>

#include "core/base/log.h"
#include "core/base/ranges.h"
#include "core/job/group/rejoining.h"
#include "core/job/preflight/places_in_use.h"

namespace ckpt {

Site::Site(const Context& context, Snapshot& snapshot, RestoreOptions options, Original original,
           std::vector<const kinds::Kind*> kinds)
    : context_(context),
      manifest_(snapshot.manifest),
      options_(std::move(options)),
      kinds_(std::move(kinds)),
      scope_{context.pipeline,
             snapshot,
             manifest_,
             options_,
             original,
             context.privileges,
             context.report.warnings,
             report_,
             JobLock::is_held,
             std::bind_front(reasons_to_keep, std::cref(context), std::cref(snapshot))},
      plan_{.root = manifest_.processes[0].pid,
            .isolated = options_.clone,
            .network = options_.network} {
  rebuilds_.add(kinds_, &kinds::Kind::rebuild, scope_);
}

void Site::reserve() {
  // The checks find a job that runs, but not one that another restore has yet to build.
  if (scope_.original == Original::kIsGone) {
    const ProcessInfo& root = manifest_.processes[0];
    const std::string command = fmt::format("{}", fmt::join(root.command, "\n"));
    std::optional<HostLock> lock = HostLock::try_acquire(fmt::format(
        "restore-{}{}-{}", root.pid, pid_namespace_tag(), to_hex(hash_of(text_bytes(command)))));
    if (!lock) {
      throw Error({{0, "another ckpt command is restoring this job",
                    "Wait for it, or add --clone to run a copy beside it.", ErrorId::kJobRunning}});
    }
    identity_lock_.emplace(std::move(*lock));
  }
  keep_pids_free(pids_of(manifest_));
  rebuilds_.each(&Rebuild::reserve);
}

GpuPlacement Site::check(Blockers& blockers) {
  if (manifest_.kind != SnapshotKind::kJob) {
    blockers.add({0, "this is the GPU state of a suspended job, not a whole job",
                  fmt::format("Use `ckpt resume --pid {}`.", manifest_.processes[0].pid),
                  ErrorId::kWrongSnapshot});
    return {};
  }
  if (const std::optional<Blocker> blocker = other_node_count(manifest_, nodes())) {
    blockers.add(*blocker);
    return {};
  }
  context_.criu.find_in_background();
  for_each_kind(kinds_, &kinds::Kind::check_restore, kinds::RestoreCheck{scope_, blockers, plan_});
  check_site(blockers);
  rebuilds_.each(&Rebuild::check, blockers);
  GpuPlacement placement =
      place_on_gpus(context_, manifest_, options_.gpus, room_of(filled_blocks_), blockers);
  blockers.attempt([&] { context_.criu.version(); });
  return placement;
}

void Site::prepare(Journal& journal) {
  rebuilds_.each(&Rebuild::place, plan_);
  namespaces_ = Namespaces::create(plan_);
  std::vector<pid_t> pids = {stand_in_root()};
  if (pids[0] == 0) pids = transformed(manifest_.processes, &ProcessInfo::pid);
  journal.root = pids[0];
  old_pids_lock_.emplace(pids);
  if (namespaces_.init() != 0 && !options_.clone) {
    log::note(fmt::format("the job's {} are taken, so it gets a PID namespace of its own",
                          plan_.own_terminals ? "terminals' numbers" : "PIDs"));
  }
  rebuilds_.each(&Rebuild::place_within, namespaces_, stand_ins_);
}

void Site::admit(const std::vector<pid_t>& tree, const Path& /*directory*/) {
  if (stand_in_root() != 0) new_pids_lock_.emplace(tree);
}

void Site::finish(const Journal& journal, const PidMap& pids) {
  const BuiltJob job{journal.processes, pids, namespaces_};
  rebuilds_.each(&Rebuild::finish, job);
  for_each_kind(kinds_, &kinds::Kind::finish_restore, scope_, job);
  context_.report.generation = report_.generation;
}

void Site::announce(Journal& journal) {
  if (options_.pid_file)
    replace_text(*options_.pid_file, fmt::format("{}\n", journal.top_process()), false, 0644);
}

void Site::keep() {
  rebuilds_.each(&Rebuild::keep);
  context_.report.files = report_.files;
}

}  // namespace ckpt
