#pragma once

#include <span>

#include "core/base/cancellation.h"

namespace ckpt {

/// The one source of this process's cancellation.
Cancellation::Source& interrupts();

/// From now on, each of `signals` is a request to that source.
void interrupt_on(std::span<const int> signals);
void ignore_signals(std::initializer_list<int> signals);

}  // namespace ckpt
