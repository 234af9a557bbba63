#pragma once

#include <fmt/core.h>
#include <sys/sysmacros.h>

#include "core/resources/capture.h"
#include "core/resources/rebuild.h"

namespace ckpt::kinds {

/// The question whether a job can be saved. Answer by adding to `blockers`.
struct SaveCheck {
  const JobResources& resources;
  const Privileges& privileges;
  Blockers& blockers;

  pid_t root() const { return resources.tree[0]; }
};

/// The question whether a job can be restored. Answer by adding to `blockers`, or by putting in
/// `plan` the namespaces that avoid the conflict.
struct RestoreCheck : RestoreScope {
  Blockers& blockers;
  Namespaces::Plan& plan;
};

/// What a save and a restore do about one kind of resource, in the order of their steps. A kind
/// leaves out the steps that do not concern it. One that has data to carry between steps, or
/// something to undo, gives a Capture or a Rebuild.
struct Kind {
  /// Fills in its members of `resources`, which has the tree, statuses and descriptors, and what
  /// earlier kinds have found.
  void (*find)(JobResources& resources) = nullptr;

  /// For each living process, then for each of its descriptors, and at last for the whole job.
  void (*check_process)(const SaveCheck& check, const ProcessStatus& process) = nullptr;
  void (*check_descriptor)(const SaveCheck& check, const OpenFile& file) = nullptr;
  void (*check_job)(const SaveCheck& check) = nullptr;

  /// For what comes and goes as the job runs. It is asked again once the job is frozen.
  void (*check_queues)(const SaveCheck& check) = nullptr;

  /// For each tracked process of a job that is to give up its GPU memory and live on.
  void (*check_tracked_suspend)(pid_t pid, Blockers& blockers) = nullptr;

  /// May be called several times for one process.
  void (*prepare_dump)(ProcessId process) = nullptr;
  void (*instruct_criu)(const JobResources& resources, CriuDump::Subject& subject) = nullptr;
  void (*describe)(const JobResources& resources, Manifest& manifest) = nullptr;
  std::unique_ptr<Capture> (*capture)(const CaptureScope& scope) = nullptr;

  void (*check_restore)(const RestoreCheck& check) = nullptr;
  /// Runs within the job's namespaces; see Namespaces::run.
  void (*prepare_restore)(const Manifest& manifest, Duration patience,
                          const Cancellation& cancellation) = nullptr;
  std::unique_ptr<Rebuild> (*rebuild)(const RestoreScope& scope) = nullptr;
  /// Gives the processes what CRIU has left out, after every Rebuild::finish.
  void (*finish_restore)(const RestoreScope& scope, const BuiltJob& job) = nullptr;
};

/// Fits Kind::capture if `Share` is a Capture, and Kind::rebuild if it is a Rebuild.
template <typename Share,
          typename Base = std::conditional_t<std::is_base_of_v<Capture, Share>, Capture, Rebuild>,
          typename Scope>
std::unique_ptr<Base> make(const Scope& scope) {
  return std::make_unique<Share>(scope);
}

extern const Kind kAddresses, kAreas, kAttachments, kClock, kConnections, kConsent, kCpu,
    kCredentials, kDatagramSenders, kDescriptors, kFiles, kHelpers, kIdentity, kIoUring, kIpc,
    kKeptConnections, kLifetimes, kLimits, kListeners, kNamespaces, kOriginal, kOutputs, kPids,
    kQueues, kRdma, kRemadeFiles, kSavedFiles, kSession, kSharedFiles, kSocketFiles, kSocketOptions,
    kSpentWatches, kTerminals, kThreads, kThreadStates;

/// The blocker for a descriptor, which is `what`.
inline Blocker undumpable(const OpenFile& file, const std::string& what,
                          const std::string& remedy) {
  return {
      file.pid,
      fmt::format("process {} holds {} (fd {}), which CRIU cannot dump", file.pid, what, file.fd),
      remedy, ErrorId::kUndumpable};
}

/// The same for what the job is about to get rid of by itself.
inline Blocker undumpable_now(const OpenFile& file, const std::string& what,
                              const std::string& once) {
  Blocker blocker = undumpable(file, what, "Run the command again once the job has " + once + ".");
  blocker.id = ErrorId::kJobChanged;
  return blocker;
}

/// From the IDs that the snapshot has for the restored job's threads, to ours.
PidMap restored_threads(const Manifest& manifest, const PidMap& pids);

bool is_rdma_device(const OpenFile& file);
bool is_message_queue(const OpenFile& file);

/// Such as /dev/null and /dev/urandom.
inline bool is_memory_device(const struct stat& status) {
  return S_ISCHR(status.st_mode) && major(status.st_rdev) == 1;
}

}  // namespace ckpt::kinds
