#pragma once

#include "core/base/error.h"
#include "core/criu/stand_ins.h"
#include "core/os/namespaces.h"
#include "core/resources/attachments/attachments.h"
#include "core/store/restore_options.h"

namespace ckpt {

/// A blocker for each log that is not redirected, and has no directory to go on in.
std::vector<Blocker> logs_without_directory(const Manifest& manifest,
                                            const Redirections& redirections);

/// Creates the output files that a job with mounts of its own would otherwise make where nobody
/// else sees them. Returns those in /dev/shm.
std::set<Path> create_output_files(const Manifest& manifest, const Redirections& redirections);

/// Connects a restored job's attachments. Logs continue at their end; the rest go to this
/// command's own standard streams. `redirections` override both.
class Reattachment {
 public:
  /// Opens the files, so that a bad path is known before anything is restored.
  Reattachment(const Manifest& manifest, const Redirections& redirections,
               const Namespaces& namespaces);

  /// What CRIU is to inherit: the logs, and stand-ins for the rest and for remade files.
  const StandIns& stand_ins() const { return stand_ins_; }
  /// Replaces the stand-ins in the restored processes, which must be stopped.
  void finish(const PidMap& pids) const;

 private:
  void open_files(const Manifest& manifest, const Redirections& redirections);
  int target_of(const Attachment& attachment) const;
  int end_of(const Attachment& attachment) const;
  const UniqueFd& redirection_of(const Attachment& attachment) const;
  /// `logs` are those that go on in their own files.
  UniqueFd stand_in_for(const Attachment& attachment, const std::vector<Attachment>& logs,
                        const Manifest& manifest);

  pid_t root_;
  std::vector<Attachment> attachments_;
  std::vector<UniqueFd> standard_streams_;
  UniqueFd output_;
  UniqueFd error_;
  UniqueFd null_;
  bool share_input_;
  bool is_container_;
  std::vector<UniqueFd> opened_;
  StandIns stand_ins_;
};

}  // namespace ckpt
