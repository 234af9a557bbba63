#pragma once

#include "core/job/migration/target.h"
#include "tools/service/request.h"

namespace ckpt::service {

/// Restores each arriving job in a process of its own, with the server's `settings` for threads,
/// memory, I/O, CRIU, encryption and GPUs. They must outlive it. A server has threads and so cannot
/// fork a worker: it starts this program again, and sends it the request.
MigrationHost::Restore restore_in_subprocess(const Settings& settings);

/// The same for filling its GPUs beforehand.
MigrationHost::Fill fill_in_subprocess(const Settings& settings);

/// If one of those is why this program runs, this plays that part and returns its exit status.
std::optional<int> run_as_arrival();

}  // namespace ckpt::service
