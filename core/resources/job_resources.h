#pragma once

#include "core/criu/criu.h"
#include "core/resources/attachments/attachments.h"
#include "core/resources/files/job_files.h"
#include "core/resources/sockets/sockets.h"

// All that a job holds outside its memory and its GPUs.
namespace ckpt {

/// What a process tree held at one moment.
struct JobResources {
  std::vector<pid_t> tree;  ///< The root first.
  std::vector<Attachment> attachments;
  JobSockets sockets;
  std::vector<HeldFile> files;  ///< Without the attachments.

  std::map<pid_t, ProcessStatus> statuses;  ///< Of those in `tree` that had not ended.
  DescriptorTables descriptors;
  MemoryMaps maps;
  std::vector<HeldFile> files_and_logs;
  std::vector<RemadeFile> remade_files;
  std::vector<OpenFile> off_mounts;  ///< Not to be found by their paths.
  ProbedThreads probed_threads;      ///< Empty until the job is frozen, like the next two.
  std::set<std::string> watched_paths;
  std::map<std::uint64_t, TcpPosition> tcp_positions;  ///< Only of a job with other nodes.
  /// Why the attachments are unknown, as for a job whose namespaces we may not enter. The checks
  /// explain that better, so only dump_subject_of and describe_resources throw it.
  std::optional<Error> attachments_failure;
  /// The root is a container's first process. The paths in `files` then mean nothing here, and
  /// `files_and_logs` is empty.
  bool is_container = false;
};

/// The IDs of all the job's threads.
inline std::set<pid_t> pids_of(const Manifest& manifest) {
  std::set<pid_t> pids;
  for (const ProcessInfo& process : manifest.processes) {
    pids.insert(process.pid);
    pids.insert(process.threads.begin(), process.threads.end());
  }
  return pids;
}

}  // namespace ckpt
