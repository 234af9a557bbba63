#pragma once

// Two kinds of library get past the symbols that the tracker exports: one that is opened with
// RTLD_DEEPBIND, and one that is linked to a function which is newer than the tracker. Their
// imports are rewritten, so that they pass the gate like any other.
namespace ckpt::tracker {

/// The job is about to open a library with RTLD_DEEPBIND.
void expect_deep_binding();

/// Rewrites the imports of all that was loaded since the last call. It takes the loader's lock, so
/// the gate must be open.
void rebind_imports();

/// The same, but it costs nothing in a job that has never used RTLD_DEEPBIND. Call it at each
/// dlsym, which is how the job gets into such a library.
void rebind_deep_imports();

}  // namespace ckpt::tracker
