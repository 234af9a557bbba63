// Terminals, pipes, sockets and logs that lead out of the job. Reattachment connects them anew.

#include "core/resources/kind.h"

#include "core/resources/attachments/reattachment.h"

namespace ckpt::kinds {
namespace attachments {

void find(JobResources& resources) {
  resources.attachments =
      find_attachments(resources.descriptors, resources.sockets, resources.is_container);
}

const std::vector<Attachment>& attachments_of(const JobResources& resources) {
  if (resources.attachments_failure) throw Error(*resources.attachments_failure);
  return resources.attachments;
}

void instruct_criu(const JobResources& resources, CriuDump::Subject& subject) {
  for (const Attachment& attachment : attachments_of(resources)) {
    if (attachment.kind == Attachment::Kind::kTerminal) subject.external.insert(attachment.id);
    if (attachment.kind == Attachment::Kind::kSocket) {
      subject.external.insert("unix" + attachment.id.substr(attachment.id.find('[')));
    }
  }
}

void describe(const JobResources& resources, Manifest& manifest) {
  manifest.attachments = attachments_of(resources);
}

class Reattached final : public Rebuild {
 public:
  explicit Reattached(const RestoreScope& scope) : scope_(scope) {}

  void place_within(const Namespaces& namespaces, StandIns& stand_ins) override {
    stand_ins = made_.emplace(scope_.manifest, scope_.options.redirections, namespaces).stand_ins();
  }
  void finish(const BuiltJob& job) override { made_->finish(job.pids); }

 private:
  const RestoreScope& scope_;
  std::optional<Reattachment> made_;
};

}  // namespace attachments

const Kind kAttachments = {.find = attachments::find,
                           .instruct_criu = attachments::instruct_criu,
                           .describe = attachments::describe,
                           .rebuild = make<attachments::Reattached>};

}  // namespace ckpt::kinds
