#pragma once

#include "core/base/blockers.h"
#include "core/criu/criu.h"
#include "core/os/privileges.h"
#include "core/process/container/site.h"
#include "core/process/file_digests.h"
#include "core/process/job_files.h"
#include "core/process/reattachment.h"
#include "core/process/sockets.h"

// All that a job holds outside its memory and its GPUs. Each kind of resource has a file in kinds/
// that says whether it blocks a save or a restore, and what either must do about it. The functions
// here go through all the kinds.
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
  std::vector<std::pair<pid_t, OpenFile>> off_mounts;  ///< Not to be found by their paths.
  /// The contents of files, as far as they were read before the pause; see read_needed_files.
  FileDigests digests;
  ProbedThreads probed_threads;  ///< Empty until the job is frozen.
  /// Why the attachments are unknown, as for a job whose namespaces we may not enter. The checks
  /// explain that better, so only dump_subject_of and describe_resources throw it.
  std::optional<Error> attachments_failure;
  /// The root is a container's first process. The paths in `files` then mean nothing here, and
  /// `files_and_logs` is empty.
  bool is_container = false;
};

/// Looks at each process once, and touches none.
JobResources survey_resources(const std::vector<pid_t>& tree);

/// Adds what CRIU could not dump, even after prepare_for_dump.
void check_for_save(const JobResources& resources, const Privileges& privileges,
                    Blockers& blockers);
/// Adds what has come in the way since, if anything.
void check_frozen(const JobResources& resources, const Privileges& privileges, Blockers& blockers);
/// Clears away, in the living ones of `processes`, what is in CRIU's way and harmless to change.
void prepare_for_dump(const std::vector<ProcessId>& processes);
CriuDump::Subject dump_subject_of(const JobResources& resources);
/// Notes in `manifest` what a restore must find or connect, but for describe_needed_files, which is
/// slow. Refuses if a file has lost its name.
void describe_resources(const JobResources& resources, Manifest& manifest);

/// Where and how a job is to come back.
struct RestoreSite {
  bool clone = false;  ///< Beside a running original.
  std::optional<Path> network;
  /// The original is frozen, and will end if this copy runs.
  bool replaces_original = false;
  Redirections redirections;
  std::optional<Path> pid_file;
  bool replaces_files = false;             ///< Those that differ from the snapshot's copies.
  std::optional<ContainerSite> container;  ///< If a runtime has made one ready.

  /// Whether it would be a mistake if the job were running on this host already.
  bool is_only_copy() const { return !clone && !network && !replaces_original && !container; }
  ContainerSite for_container(const Manifest& manifest) const {
    return container ? *container : ContainerSite::as_saved(manifest.container, network);
  }
};

/// Adds all that keeps the snapshot's job from running at `site`, its GPUs aside, and returns the
/// namespaces that it needs. `is_reserved` names PIDs that are free but that another restore is
/// about to use. Only the manifest is needed if the job has no shared files.
Namespaces::Plan check_for_restore(Pipeline& pipeline, const Snapshot& snapshot,
                                   const RestoreSite& site, const Privileges& privileges,
                                   const std::function<bool(pid_t)>& is_reserved,
                                   Blockers& blockers);
/// Clears the way in the job's namespaces, just before CRIU. It may wait for `patience`.
void prepare_for_restore(const Manifest& manifest, const Namespaces& namespaces, Duration patience,
                         const Cancellation& cancellation);
/// Gives the restored processes, which must be stopped, what CRIU has left out.
void finish_restore(const Manifest& manifest, const Namespaces& namespaces, const PidMap& pids);

/// The IDs of all the job's threads.
std::set<pid_t> pids_of(const Manifest& manifest);

/// Nothing unless the descriptor is of an RDMA device.
std::optional<Blocker> rdma_blocker(pid_t pid, const OpenFile& file);

}  // namespace ckpt
