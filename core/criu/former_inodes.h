#pragma once

#include "core/criu/pages.h"
#include "core/os/namespaces.h"
#include "core/pipeline/pipeline.h"

namespace ckpt {

/// PyTorch passes tensors between processes as deleted files in /dev/shm, and remembers each living
/// one by its inode number. Another /dev/shm counts anew, so a later batch could get the number of
/// an earlier one, and the job would silently take the one for the other. These are the numbers
/// that a snapshot's job remembers, so that no file gets them again.
class FormerInodes {
 public:
  /// Gives at least the first entry of the CRIU file with that name. Any thread may call it.
  using ReadStart = std::function<std::vector<std::byte>(const std::string& name)>;

  FormerInodes() = default;
  /// `files` has files.img and remap-fpath.img. `frozen` is as in the manifest.
  FormerInodes(Pipeline& pipeline, const CriuFiles& files, const ReadStart& read_start,
               std::uint64_t frozen);

  /// How many numbers the tmpfs `device` must pass over, if `last` was the last that it gave. Each
  /// takes some microseconds, so a distant one counts only if the job may still hold its tensor
  /// when the tmpfs gets there, and if that has the same device number.
  std::uint64_t count_to_skip(dev_t device, ino_t last) const;

  /// Has the job's /dev/shm pass over them. Call it before CRIU makes the deleted files anew.
  void retire(Pipeline& pipeline, const Namespaces& namespaces) const;
  /// The same for the container whose first process is `init`, once CRIU has made its mounts.
  void retire_in_container(Pipeline& pipeline, pid_t init) const;

 private:
  struct Former {
    ino_t number = 0;
    dev_t device = 0;
    bool is_lasting = false;  ///< It is too old for a batch on its way to the trainer.
  };

  void retire_in(Pipeline& pipeline, const UniqueFd& directory) const;

  std::vector<Former> inodes_;  // ascending
  std::uint64_t mount_ = 0;     // the ID that /dev/shm had
};

}  // namespace ckpt
