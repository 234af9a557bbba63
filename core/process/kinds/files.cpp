// Files and directories that the job holds, and that the snapshot does not carry.

#include "core/process/kinds/table.h"

namespace ckpt::kinds {
namespace {

void find(JobResources& resources) {
  resources.files_and_logs = find_held_files(resources.descriptors);
  resources.files = without_attachments(resources.files_and_logs, resources.attachments);
}

void check_job(const SaveCheck& check) {
  check.blockers.add(unreachable_files(check.resources.files_and_logs));
}

void describe(Pipeline& pipeline, const JobResources& resources, Manifest& manifest) {
  if (auto lost = unreachable_files(resources.files); !lost.empty()) throw Error(std::move(lost));
  manifest.needed_files = describe_needed_files(pipeline, resources.files);
}

void check_restore(const RestoreCheck& check) {
  const RestoreSite& site = check.site;
  const bool beside_original = (site.clone || site.network) && !site.replaces_original;
  check.blockers.add(unusable_files(check.manifest, beside_original));
}

}  // namespace

const Kind kFiles = {
    .find = find, .check_job = check_job, .describe = describe, .check_restore = check_restore};

}  // namespace ckpt::kinds
