#pragma once

#include <sys/types.h>

#include <span>

#include "core/base/cancellation.h"

namespace ckpt {

/// The one source of this process's cancellation.
Cancellation::Source& interrupts();

/// From now on, each of `signals` is a request to that source.
void interrupt_on(std::span<const int> signals);
/// The same for a worker, to which `foreground` passes its signals on. Only the first counts, and
/// then each Ctrl-C. A signal to the whole cgroup arrives twice, and must not give up the rollback.
void interrupt_worker_on(std::span<const int> signals, pid_t foreground);
void ignore_signals(std::initializer_list<int> signals);

}  // namespace ckpt
