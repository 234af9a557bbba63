#pragma once

#include "core/job/context.h"

namespace ckpt {

/// Restores the frozen job `tree` in namespaces of its own, as far as that can be done without its
/// bulk memory and without running it, and ends that copy. Throws if CRIU fails. Where this host
/// cannot restore any job, it only warns. It works below the private `directory`.
void try_restore(const Context& context, CriuDump& dump, const Manifest& manifest,
                 const std::vector<pid_t>& tree, const Path& directory);

}  // namespace ckpt
