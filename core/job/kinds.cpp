#include "core/job/kinds.h"

#include "core/container/kind.h"
#include "core/container/mounts.h"
#include "core/resources/files/needed_files.h"

namespace ckpt {
namespace {

using kinds::Kind;

constexpr std::array kTable = {
    &kinds::kCpu,
    &kinds::kClock,
    &kinds::kNamespaces,
    &kinds::kSession,
    &kinds::kCredentials,
    &kinds::kLifetimes,
    &kinds::kAddresses,
    &kinds::kAreas,
    &kinds::kIoUring,
    &kinds::kDescriptors,
    &kinds::kIpc,
    &kinds::kRdma,
    &kinds::kConnections,
    &kinds::kAttachments,  // found after kConnections; the first to give CRIU descriptors
    &kinds::kQueues,
    &kinds::kHelpers,
    &kinds::kRemadeFiles,
    &kinds::kConsent,
    &kinds::kContainer,  // found after kAttachments and kRemadeFiles, and amends them
    &kinds::kOriginal,
    &kinds::kListeners,
    &kinds::kSocketFiles,
    &kinds::kSocketOptions,
    // Captured after kSocketOptions, since it peeks. Placed after kListeners, whose sockets it
    // leaves alone.
    &kinds::kDatagramSenders,
    &kinds::kSpentWatches,  // finished after the kinds that replace descriptors
    &kinds::kFiles,         // found after kAttachments, which it leaves out
    &kinds::kSharedFiles,
    &kinds::kPids,
    &kinds::kTerminals,
    &kinds::kThreads,
    &kinds::kThreadStates,
    &kinds::kSavedFiles,
    &kinds::kOutputs,  // placed after kSavedFiles, in whose directories they may lie
    &kinds::kKeptConnections,
    &kinds::kIdentity,
    &kinds::kLimits,
};

}  // namespace

Kinds all_kinds() { return kTable; }

JobResources survey_resources(const std::vector<pid_t>& tree) {
  JobResources resources{
      .tree = tree, .descriptors = read_descriptor_tables(tree), .maps = read_memory_maps(tree)};
  for (const pid_t pid : tree) {
    const std::optional<ProcessStatus> status = process_status(pid);
    if (status && !status->has_ended()) resources.statuses[pid] = *status;
  }
  resources.is_container = is_container(tree[0]);
  for_each_kind(kTable, &Kind::find, resources);
  return resources;
}

void check_for_save(const JobResources& resources, const Privileges& privileges,
                    Blockers& blockers) {
  const kinds::SaveCheck check{resources, privileges, blockers};
  for (const auto& [pid, files] : resources.descriptors) {
    const auto status = resources.statuses.find(pid);
    // Some checks read /proc, where a process that has since ended would seem to be out of reach.
    if (status == resources.statuses.end() || !is_viable(status->second.id)) continue;
    for_each_kind(kTable, &Kind::check_process, check, status->second);
    for (const OpenFile& file : files) for_each_kind(kTable, &Kind::check_descriptor, check, file);
  }
  for_each_kind(kTable, &Kind::check_job, check);
  for_each_kind(kTable, &Kind::check_queues, check);
}

void check_frozen(const JobResources& resources, const Privileges& privileges, Blockers& blockers) {
  const kinds::SaveCheck check{resources, privileges, blockers};
  for_each_kind(kTable, &Kind::check_queues, check);
}

void prepare_for_dump(const std::vector<ProcessId>& processes) {
  for (const ProcessId& id : processes) {
    if (is_viable(id)) for_each_kind(kTable, &Kind::prepare_dump, id);
  }
}

CriuDump::Subject dump_subject_of(const JobResources& resources) {
  CriuDump::Subject subject{.root = resources.tree[0]};
  for_each_kind(kTable, &Kind::instruct_criu, resources, subject);
  return subject;
}

void describe_resources(const JobResources& resources, Manifest& manifest) {
  for_each_kind(kTable, &Kind::describe, resources, manifest);
}

void draft_resources(Pipeline& pipeline, const JobResources& resources, Manifest& manifest) {
  describe_resources(resources, manifest);
  manifest.needed_files =
      describe_needed_files(pipeline, resources.files,
                            read_needed_files(pipeline, resources.files, resources.descriptors));
}

}  // namespace ckpt
