#pragma once

// Every way by which a job finds a function of the driver leads to a stub of ours, which takes the
// call through the gate: the symbols that this library exports, dlsym, and cuGetProcAddress.
namespace ckpt::tracker {

/// What to give the job in place of `function`, which cuGetProcAddress has found for `name`.
void* stub_for_proc_address(void* function, const char* name, bool is_per_thread);

}  // namespace ckpt::tracker
