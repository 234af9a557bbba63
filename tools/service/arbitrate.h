#pragma once

#include "tools/service/request.h"

namespace ckpt::service {

/// Is the arbiter for every user of this host, until SIGINT or SIGTERM.
void arbitrate(const Arbitrate& verb, const Settings& settings, const Cancellation& cancellation);

/// If this program was started as one user's arbiter, is that, and returns the exit status.
std::optional<int> run_as_own_arbiter();

}  // namespace ckpt::service
