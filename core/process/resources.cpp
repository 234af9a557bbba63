#include "core/process/resources.h"

#include "core/process/container/mounts.h"
#include "core/process/kinds/table.h"

namespace ckpt {
namespace {

using kinds::Kind;

// Takes `step` for each kind that has it.
template <typename Step, typename... Arguments>
void for_each_kind(Step Kind::*step, Arguments&... arguments) {
  for (const Kind* kind : kinds::kTable) {
    if (kind->*step != nullptr) (kind->*step)(arguments...);
  }
}

}  // namespace

JobResources survey_resources(const std::vector<pid_t>& tree) {
  JobResources resources{
      .tree = tree, .descriptors = read_descriptor_tables(tree), .maps = read_memory_maps(tree)};
  for (const pid_t pid : tree) {
    const std::optional<ProcessStatus> status = process_status(pid);
    if (status && !status->has_ended()) resources.statuses[pid] = *status;
  }
  resources.is_container = is_container(tree[0]);
  for_each_kind(&Kind::find, resources);
  return resources;
}

void check_for_save(const JobResources& resources, const Privileges& privileges,
                    Blockers& blockers) {
  const kinds::SaveCheck check{resources, privileges, blockers};
  for (const auto& [pid, files] : resources.descriptors) {
    const auto status = resources.statuses.find(pid);
    // Some checks read /proc, where a process that has since ended would seem to be out of reach.
    if (status == resources.statuses.end() || !is_alive(status->second.id)) continue;
    for_each_kind(&Kind::check_process, check, status->second);
    for (const OpenFile& file : files) for_each_kind(&Kind::check_descriptor, check, pid, file);
  }
  for_each_kind(&Kind::check_job, check);
  for_each_kind(&Kind::check_queues, check);
}

void check_frozen(const JobResources& resources, const Privileges& privileges, Blockers& blockers) {
  const kinds::SaveCheck check{resources, privileges, blockers};
  for_each_kind(&Kind::check_queues, check);
}

void prepare_for_dump(const std::vector<ProcessId>& processes) {
  for (const ProcessId& id : processes) {
    if (is_viable(id)) for_each_kind(&Kind::prepare_dump, id);
  }
}

CriuDump::Subject dump_subject_of(const JobResources& resources) {
  CriuDump::Subject subject{.root = resources.tree[0]};
  for_each_kind(&Kind::instruct_criu, resources, subject);
  return subject;
}

void describe_resources(const JobResources& resources, Manifest& manifest) {
  for_each_kind(&Kind::describe, resources, manifest);
}

Namespaces::Plan check_for_restore(Pipeline& pipeline, const Snapshot& snapshot,
                                   const RestoreSite& site, const Privileges& privileges,
                                   const std::function<bool(pid_t)>& is_reserved,
                                   Blockers& blockers) {
  const Manifest& manifest = snapshot.manifest;
  Namespaces::Plan plan{
      .root = manifest.processes[0].pid, .isolated = site.clone, .network = site.network};
  const kinds::RestoreCheck check{pipeline,   snapshot,    manifest, site,
                                  privileges, is_reserved, blockers, plan};
  if (!manifest.is_container() && !site.container) {
    for_each_kind(&Kind::check_restore, check);
    return plan;
  }
  // The other kinds look at this host's files, addresses and PIDs, and a container has its own.
  for (const Kind* kind : {&kinds::kCpu, &kinds::kClock, &kinds::kContainer, &kinds::kThreads,
                           &kinds::kThreadStates, &kinds::kOutputs})
    kind->check_restore(check);
  plan = {};
  return plan;
}

void prepare_for_restore(const Manifest& manifest, const Namespaces& namespaces, Duration patience,
                         const Cancellation& cancellation) {
  namespaces.run([&] { for_each_kind(&Kind::prepare_restore, manifest, patience, cancellation); });
}

void finish_restore(const Manifest& manifest, const Namespaces& namespaces, const PidMap& pids) {
  for_each_kind(&Kind::finish_restore, manifest, namespaces, pids);
}

std::set<pid_t> pids_of(const Manifest& manifest) {
  std::set<pid_t> pids;
  for (const ProcessInfo& process : manifest.processes) {
    pids.insert(process.pid);
    pids.insert(process.threads.begin(), process.threads.end());
  }
  return pids;
}

}  // namespace ckpt
