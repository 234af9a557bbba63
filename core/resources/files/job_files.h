#pragma once

#include <sys/stat.h>

#include <vector>

#include "core/base/error.h"
#include "core/format/manifest.h"
#include "core/resources/tables.h"

// The files that a job has open or mapped.
namespace ckpt {

inline constexpr std::string_view kSharedMemoryDirectory = "/dev/shm/";

inline bool is_in_shared_memory(std::string_view path) {
  return path.starts_with(kSharedMemoryDirectory);
}

/// A regular file or a directory that has a name, or had one and is still linked elsewhere.
struct HeldFile {
  pid_t pid = 0;
  std::string path;  ///< As the job sees it.
  Path handle;       ///< Opens it from here, for as long as the job holds it.
  struct stat status {};
  bool is_unlinked = false;
  bool is_written = false;
  bool is_locked = false;
  std::string target;         ///< As /proc names it, with " (deleted)" after a name that is gone.
  bool is_stored_to = false;  ///< It is mapped shared and writable.
  std::optional<std::pair<pid_t, int>> lease;  ///< The descriptor that has a write lease on it.
  bool is_of_host = false;  ///< In a /dev/shm that a container shares with its host.

  /// For reading at given offsets, without breaking that lease. Empty, with errno set, on failure.
  UniqueFd open() const;
  bool is_shared_memory() const {
    return S_ISREG(status.st_mode) && is_in_shared_memory(path) && !is_of_host;
  }
};

/// What the processes have open, mapped or as their directory, each once, without virtual files.
std::vector<HeldFile> find_held_files(const DescriptorTables& tables, const MemoryMaps& maps);
std::vector<HeldFile> without_attachments(std::vector<HeldFile> files,
                                          const std::vector<Attachment>& attachments);
/// Both in one step.
std::vector<HeldFile> find_held_files(const std::vector<pid_t>& tree,
                                      const std::vector<Attachment>& attachments);

/// A blocker for each that could not be opened again by its name.
std::vector<Blocker> unreachable_files(const std::vector<HeldFile>& files);

/// CRIU opens files as root, and follows links that the job's user may just have put in their way.
/// Throws if the restored `tree` holds any that the job did not, outside `criu_directory`.
void check_restored_files(const Manifest& manifest, const std::vector<pid_t>& tree,
                          const Path& criu_directory);

/// Whether some other process has the file of `fd` open or mapped.
bool is_in_use(int fd);

}  // namespace ckpt
