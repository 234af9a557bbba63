#pragma once

#include "tests/sim/device.h"

// What the simulated driver's functions have in common.
namespace sim {

/// A context is the address of its GPU's count of references.
extern thread_local int* current;
int gpu_of(const int* context);

/// The code in the control fail-`name`, once.
int injected_failure(const std::string& name);

template <typename Call>
int on_device(Call call) {
  if (device == nullptr) return is_initialized ? kInvalidContext : kNotInitialized;
  const auto running = device->wait_until_running();
  return call(*device);
}

template <typename Call>
int in_context(Call call) {
  return current == nullptr ? kInvalidContext : on_device(call);
}

/// Invalidates the captures that forbid the call, and says whether there were any.
bool breaks_captures(Device& gpu, bool even_if_relaxed);
int enqueue(void* stream, Device::Work work);

}  // namespace sim
