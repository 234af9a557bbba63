#pragma once

#include <cstdint>
#include <span>

// How driver 580 sets up the preemption of a context, and what it leaves out at a restore. It is
// simulated while the control `preemption` exists, for the first context of a process that has
// kernel_module.cpp preloaded.
namespace sim::preemption {

/// Also overwrites the first orders, as loading a library like NCCL does.
void make_context(int control_device);
void checkpoint();
void restore(int control_device);

/// Writes a small copy among the orders, and returns its words there. Empty for any other copy.
std::span<const std::uint32_t> queue_copy(std::uint64_t to, std::span<const char> bytes);
/// The GPU reads those words. False if they no longer are the copy.
bool carry_out(std::span<const std::uint32_t> orders);

}  // namespace sim::preemption
