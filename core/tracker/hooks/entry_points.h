#pragma once

// Every way by which a job finds a function of the driver leads to a stub of ours, which takes the
// call through the gate: the symbols that this library exports, dlsym, dlvsym and cuGetProcAddress.
// rebinding.h deals with the imports that get past those.
namespace ckpt::tracker {

/// Whether the name is like those of the driver's functions, other than the few that touch no GPU.
bool needs_gate(const char* name);
bool is_in_driver(const void* address);

/// What to give the job in place of `function`, which cuGetProcAddress has found for `name`.
void* stub_for_proc_address(void* function, const char* name, bool is_per_thread);
/// The same for the driver's symbol `name`.
void* stub_for_symbol(void* function, const char* name);

}  // namespace ckpt::tracker
