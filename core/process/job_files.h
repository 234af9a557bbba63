#pragma once

#include <sys/stat.h>

#include <vector>

#include "core/pipeline/pipeline.h"

// The files that a job has open or mapped.
namespace ckpt {

inline constexpr std::string_view kSharedMemoryDirectory = "/dev/shm/";

/// A regular file or a directory that has a name, or had one and is still linked elsewhere.
struct HeldFile {
  pid_t pid = 0;
  std::string path;  ///< As the job sees it.
  Path handle;       ///< Opens it from here, for as long as the job holds it.
  struct stat status {};
  bool has_lost_its_name = false;

  bool is_shared_memory() const {
    return S_ISREG(status.st_mode) && path.starts_with(kSharedMemoryDirectory);
  }
};

/// Those of the processes in `tree`, each once, without `attachments` and what the kernel makes up.
std::vector<HeldFile> find_held_files(const std::vector<pid_t>& tree,
                                      const std::vector<Attachment>& attachments);

/// A blocker for each that could not be opened again by its name.
std::vector<Blocker> unreachable_files(const std::vector<HeldFile>& files);

/// What a restore must find, of those that the snapshot does not carry.
std::vector<NeededFile> describe_needed_files(Pipeline& pipeline,
                                              const std::vector<HeldFile>& files);

/// A blocker for each that is missing or has changed.
std::vector<Blocker> changed_files(const std::vector<NeededFile>& files);

}  // namespace ckpt
