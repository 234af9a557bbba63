// The ids of errors, blockers and warnings. Scripts go by them, so none is ever renamed.
// tools/error-list.py makes the list in docs/monitoring.md from this file: a comment on a line of
// its own is a heading there, and one after an id gives the meaning of that id and of those above it
// that have none.

// The command
CKPT_ERROR_ID(kUsage, "usage")  // The command line is wrong.
CKPT_ERROR_ID(kInterrupted, "interrupted")  // A signal ended the command.
CKPT_ERROR_ID(kTimeout, "timeout")  // It made no progress for `--timeout`.
CKPT_ERROR_ID(kHookFailed, "hook-failed")  // `--before` failed.
CKPT_ERROR_ID(kWorkerKilled, "worker-killed")  // Something killed ckpt's worker.
CKPT_ERROR_ID(kInUse, "in-use")  // Another command, a server or a paused job has the job or the snapshot.
CKPT_ERROR_ID(kLeaseLost, "lease-lost")  // Another command has [taken over the series](series.md#one-writer-at-a-time).
CKPT_ERROR_ID(kTooBig, "too-big")  // Something is past a stated limit.
CKPT_ERROR_ID(kInternal, "internal")  // A bug in ckpt
CKPT_ERROR_ID(kOther, "other")  // None of these

// The host
CKPT_ERROR_ID(kNoPrivileges, "no-privileges")  // ckpt lacks a capability or a permission.
CKPT_ERROR_ID(kNoSpace, "no-space")
CKPT_ERROR_ID(kNoMemory, "no-memory")  // A disk is full, or memory is short.
CKPT_ERROR_ID(kMemoryRanShort, "memory-ran-short")  // A save to a pipe gave up its copy of the job's [host memory](architecture.md#host-memory).
CKPT_ERROR_ID(kIoError, "io-error")
CKPT_ERROR_ID(kSystemError, "system-error")  // A disk failed, or another call to the kernel did.
CKPT_ERROR_ID(kBadPath, "bad-path")  // A path is missing, or is not what it must be.
CKPT_ERROR_ID(kCriuUnusable, "criu-unusable")
CKPT_ERROR_ID(kCriuFailed, "criu-failed")  // CRIU is missing or cannot work here, or it failed on this job.
CKPT_ERROR_ID(kNetworkUnusable, "network-unusable")  // ckpt cannot hold back the job's packets.
CKPT_ERROR_ID(kCpuMismatch, "cpu-mismatch")  // The processor lacks instructions that the job had.
CKPT_ERROR_ID(kAddressInUse, "address-in-use")  // An address that the job listened on is taken or missing.
CKPT_ERROR_ID(kNoCgroups, "no-cgroups")  // ckpt cannot [use the cgroups](reliability.md#stopping-ckpt) that protect the job.
CKPT_ERROR_ID(kNamespace, "namespace")  // A namespace cannot be made, joined or saved.

// The GPU
CKPT_ERROR_ID(kNoDriver, "no-driver")
CKPT_ERROR_ID(kDriverFailed, "driver-failed")  // The driver is missing or too old, or a call to it failed.
CKPT_ERROR_ID(kDriverMismatch, "driver-mismatch")
CKPT_ERROR_ID(kGpuMismatch, "gpu-mismatch")  // The driver or the GPUs are not like the snapshot's.
CKPT_ERROR_ID(kNoPreemption, "no-preemption")  // The GPU [cannot interrupt](tracking.md#preemption) a restored process's kernels.
CKPT_ERROR_ID(kMig, "mig")  // The GPU is divided by MIG.
CKPT_ERROR_ID(kGpuFull, "gpu-full")  // The GPU has too little free memory.
CKPT_ERROR_ID(kGpuMemoryShared, "gpu-memory-shared")  // The job shares GPU memory in a way that [cannot come back](ranks.md#what-is-refused).
CKPT_ERROR_ID(kManagedMemory, "managed-memory")  // A tracked job has [managed memory](tracking.md#managed-memory) that the tracker has not taken.
CKPT_ERROR_ID(kLockTimeout, "lock-timeout")  // GPU work outlasted `--lock-timeout`.
CKPT_ERROR_ID(kNotTracked, "not-tracked")
CKPT_ERROR_ID(kWrongEngine, "wrong-engine")  // The job was not started with `--track`, or the engine cannot do this.
CKPT_ERROR_ID(kInjectionFailed, "injection-failed")  // ckpt could not run its code in the job.
CKPT_ERROR_ID(kHolderDied, "holder-died")  // The process that held a tracked job's GPU memory was killed.

// The job
CKPT_ERROR_ID(kNoProcess, "no-process")
CKPT_ERROR_ID(kWrongJob, "wrong-job")  // The PID is nobody's, or not that of the job in question.
CKPT_ERROR_ID(kWrongState, "wrong-state")  // The job is not in a state for this command.
CKPT_ERROR_ID(kJobTraced, "job-traced")
CKPT_ERROR_ID(kJobStopped, "job-stopped")  // A debugger has it, a CUDA process of it is stopped, or its cgroup is frozen.
CKPT_ERROR_ID(kJobBusy, "job-busy")  // It [holds snapshots off](replicas.md#holding-snapshots-off).
CKPT_ERROR_ID(kJobChanged, "job-changed")  // It changed during the command in a way that cannot be saved. Try again.
CKPT_ERROR_ID(kUndumpable, "undumpable")
CKPT_ERROR_ID(kSysvMemory, "sysv-memory")
CKPT_ERROR_ID(kFileUnmounted, "file-unmounted")  // It holds [something that cannot be saved](jobs.md).
CKPT_ERROR_ID(kTrialFailed, "trial-failed")
CKPT_ERROR_ID(kNoTrial, "no-trial")  // Its snapshot failed the trial restore, or none can be made here.
CKPT_ERROR_ID(kJobRunning, "job-running")  // The original of the snapshot still runs.
CKPT_ERROR_ID(kJobUnfinished, "job-unfinished")  // An earlier command on it was cut short. Run `recover`.
CKPT_ERROR_ID(kJobInSnapshot, "job-in-snapshot")  // No part of it runs. Restore it.
CKPT_ERROR_ID(kJobDied, "job-died")  // One of its processes died.
CKPT_ERROR_ID(kNoLastSnapshot, "no-last-snapshot")  // It ended after a notice, but before the snapshot that the notice asked for.
CKPT_ERROR_ID(kSignalUnhandled, "signal-unhandled")  // It has no handler for `--signal`.

// Its files
CKPT_ERROR_ID(kFileMissing, "file-missing")
CKPT_ERROR_ID(kFileDiffers, "file-differs")
CKPT_ERROR_ID(kFileInUse, "file-in-use")  // A file is gone, is not like the snapshot's copy, or another process has it.

// The snapshot
CKPT_ERROR_ID(kNoSnapshot, "no-snapshot")  // There is none at that location.
CKPT_ERROR_ID(kUnreadable, "unreadable")  // Its manifest is damaged, so ckpt will not remove it.
CKPT_ERROR_ID(kDamaged, "damaged")
CKPT_ERROR_ID(kVersionMismatch, "version-mismatch")  // It fails a check, or is from a later release.
CKPT_ERROR_ID(kUntrusted, "untrusted")  // Another user could have written it.
CKPT_ERROR_ID(kContainerMismatch, "container-mismatch")  // It is of a container [unlike the new one](kubernetes.md#tenants).
CKPT_ERROR_ID(kWrongSnapshot, "wrong-snapshot")  // It is not of this job, or not of the kind needed.
CKPT_ERROR_ID(kDestinationTaken, "destination-taken")  // Something is at the destination already.
CKPT_ERROR_ID(kReplaced, "replaced")  // It was replaced or removed during the command.
CKPT_ERROR_ID(kKeyNeeded, "key-needed")
CKPT_ERROR_ID(kWrongKey, "wrong-key")
CKPT_ERROR_ID(kNotEncrypted, "not-encrypted")  // It is [encrypted](encryption.md) and no key or another was given, or it is plain and one was.
CKPT_ERROR_ID(kRenamed, "renamed")  // It is encrypted, and was saved [under another name](encryption.md#names).

// The peer or the bucket
CKPT_ERROR_ID(kPeerUnreachable, "peer-unreachable")
CKPT_ERROR_ID(kPeerBusy, "peer-busy")  // It does not answer or keeps failing, or has too many uploads.
CKPT_ERROR_ID(kPeerMismatch, "peer-mismatch")  // It runs another version of ckpt, or is no ckpt server.
CKPT_ERROR_ID(kBadKey, "bad-key")
CKPT_ERROR_ID(kNotPermitted, "not-permitted")  // The key is missing, blank, malformed or wrong, or the server does not allow this.
CKPT_ERROR_ID(kUploadLost, "upload-lost")  // The server was restarted during the upload, or `prune` removed a part of it.
CKPT_ERROR_ID(kNoCredentials, "no-credentials")
CKPT_ERROR_ID(kBadCredentials, "bad-credentials")  // There is no access key for [S3](s3.md), or the store rejects it.
CKPT_ERROR_ID(kNoBucket, "no-bucket")
CKPT_ERROR_ID(kWrongRegion, "wrong-region")  // The bucket does not exist, or is in another region.
CKPT_ERROR_ID(kClockSkew, "clock-skew")  // This host's clock is too far from the store's.
CKPT_ERROR_ID(kBadCertificate, "bad-certificate")
CKPT_ERROR_ID(kBadSetting, "bad-setting")  // The endpoint is not trusted, or an AWS setting or [`tenants.json`](kubernetes.md#tenants) is malformed.
CKPT_ERROR_ID(kStoreFailed, "store-failed")  // The store refused for another reason, which the message quotes.
CKPT_ERROR_ID(kNodeLost, "node-lost")
CKPT_ERROR_ID(kNodeSilent, "node-silent")  // Another node of the job [has gone, or has not answered in time](nodes.md#when-something-fails).
CKPT_ERROR_ID(kSeveralNodes, "several-nodes")  // The job or the snapshot is [on several nodes](nodes.md), and the command is for one, or for another number.
CKPT_ERROR_ID(kMigrationFailed, "migration-failed")
CKPT_ERROR_ID(kMigrationInDoubt, "migration-in-doubt")  // The job stays here, or [nobody knows yet](migration.md#if-a-migration-is-in-doubt).

// Differences and warnings
CKPT_ERROR_ID(kFileChanged, "file-changed")
CKPT_ERROR_ID(kFileUnverified, "file-unverified")  // A file that the job needs has changed, or cannot be compared.
CKPT_ERROR_ID(kFileMode, "file-mode")  // A file that the job needs has another mode.
CKPT_ERROR_ID(kFileAppeared, "file-appeared")
CKPT_ERROR_ID(kFileNotSaved, "file-not-saved")  // A file has appeared among the saved ones, or the job writes to one that `--files` does not take.
CKPT_ERROR_ID(kCoreScheduling, "core-scheduling")
CKPT_ERROR_ID(kKeyring, "keyring")
CKPT_ERROR_ID(kLandlock, "landlock")
CKPT_ERROR_ID(kSemaphoreUndo, "semaphore-undo")  // The job would lose [that state of its threads](jobs.md#threads).
CKPT_ERROR_ID(kAioRequests, "aio-requests")
CKPT_ERROR_ID(kLimitLowered, "limit-lowered")
CKPT_ERROR_ID(kStartTimes, "start-times")  // The job would lose [that state of its processes](jobs.md#processes).
CKPT_ERROR_ID(kPeerCredentials, "peer-credentials")
CKPT_ERROR_ID(kSocketLink, "socket-link")
CKPT_ERROR_ID(kSocketOption, "socket-option")  // The job would lose [that state of its sockets](jobs.md#sockets).
CKPT_ERROR_ID(kQueuedEvents, "queued-events")
CKPT_ERROR_ID(kUnreadDatagrams, "unread-datagrams")
CKPT_ERROR_ID(kUnreadInput, "unread-input")  // The job has not yet read something that will be gone.
CKPT_ERROR_ID(kUnacceptedConnection, "unaccepted-connection")
CKPT_ERROR_ID(kWaitingConnections, "waiting-connections")
CKPT_ERROR_ID(kOuterConnections, "outer-connections")  // A connection that the job has not accepted, or one to the outside, will be closed.
CKPT_ERROR_ID(kNoPeerAccess, "no-peer-access")  // Two of the job's [GPUs](jobs.md#gpus) could no longer reach each other's memory.
CKPT_ERROR_ID(kStrayHelper, "stray-helper")  // A process that seems to be the job's is outside its tree.
CKPT_ERROR_ID(kCpusMissing, "cpus-missing")
CKPT_ERROR_ID(kNodesMissing, "nodes-missing")  // This host lacks processors or NUMA nodes that the job was bound to.
