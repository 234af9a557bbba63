#pragma once

#include "core/resources/files/file_digests.h"
#include "core/resources/files/job_files.h"

// The files that a job holds and its snapshot does not, and whether they are still the same.
namespace ckpt {

/// Reads those of `files` that this host has not read as they are now, up to a limit. Call it while
/// the job runs, since it can take long.
FileDigests read_needed_files(Pipeline& pipeline, const std::vector<HeldFile>& files,
                              const DescriptorTables& tables);

/// What a restore must find. Of files that `digests` lacks, it reads only a few MiB, and
/// those whose times cannot tell of a write.
std::vector<NeededFile> describe_needed_files(Pipeline& pipeline,
                                              const std::vector<HeldFile>& files,
                                              const FileDigests& digests);

/// A blocker for each of the job's that is missing, has changed, or is locked by another process.
/// `beside_original`, also for each that the job writes to and another process has open. It reads
/// the whole of each file that is not the very one that was saved.
std::vector<Blocker> unusable_files(Pipeline& pipeline, const Manifest& manifest,
                                    bool beside_original);

/// A file that the job knows by another path than we do.
struct RelocatedFile {
  const NeededFile* file = nullptr;
  Path place;  ///< No part of it may be a symbolic link.
};

/// The same for these, which other processes may have open: containers share volumes on purpose.
std::vector<Blocker> unusable_files(Pipeline& pipeline, const std::vector<RelocatedFile>& files);

}  // namespace ckpt
