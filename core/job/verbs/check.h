#pragma once

#include "core/job/verbs/save.h"

namespace ckpt {

/// The options of the verbs that are asked about.
struct CheckOptions : SaveOptions {
  bool replace = false;
  RestoreOptions restore;
};

/// The places that those verbs would be given.
struct CheckSubjects {
  std::optional<SnapshotRef> destination;
  std::optional<Peer> target;
  std::optional<SnapshotRef> source;
};

/// `ckpt check`: runs the preflight of `migrate` if there is a target, and otherwise that of
/// `save --stop`; and that of `restore` if there is a source. A `pid` of 0 leaves out the job.
/// Throws a refusal that lists every blocker, if there is any.
void check(const Context& context, const CheckSubjects& subjects, CheckOptions options);

}  // namespace ckpt
