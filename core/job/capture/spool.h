#pragma once

#include "core/job/context.h"

namespace ckpt {

/// Where a snapshot waits that is on its way elsewhere and does not fit in memory.
inline constexpr const char* kUsualDiskSpool = "/var/tmp";

struct SpoolNeed {
  std::string id;  ///< Of the snapshot.
  std::uint64_t bytes = 0;
  std::uint64_t other_ram_bytes = 0;  ///< What the job's state takes meanwhile, elsewhere.
};

/// The room that a spool needs for so many bytes.
constexpr std::uint64_t with_spool_slack(std::uint64_t bytes) { return bytes + bytes / 16; }

/// A directory that takes that much faster than a destination would, if there is one.
std::optional<Path> find_fast_spool(const Context& context, const SpoolNeed& need);
/// The same, or failing that one on disk. Refuses if there is none.
Path require_spool(const Context& context, const SpoolNeed& need);

/// For a job that is to end: a spool in memory in which some of its `gpu_bytes` can wait for the
/// disk, if that is worth having.
std::optional<Path> find_write_buffer(const Context& context, const std::string& id,
                                      std::uint64_t gpu_bytes);
/// How much such a spool may hold.
std::uint64_t write_buffer_bytes(const Context& context, const Path& spool);

}  // namespace ckpt
