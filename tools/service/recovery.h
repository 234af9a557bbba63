#pragma once

#include "tools/service/request.h"
#include "tools/service/result.h"

namespace ckpt::service {

/// The `recover` for the job `pid` of another request, with that one's keys and limits.
Request recovery_for(const Request& interrupted, pid_t pid);

/// Recovers the job of a request whose worker was killed, and returns that request's result.
Result recover_from_dead_worker(const Request& interrupted, bool was_memory_short);

}  // namespace ckpt::service
