#pragma once

#include "core/criu/pages.h"

namespace ckpt {

/// Rewrites CRIU's `files` so that the job leads a session of its own, with no controlling
/// terminal. A stand-in could not play that terminal's part. And a job in CRIU's session would get
/// SIGHUP as CRIU ends, for being stopped in a process group that has become an orphan.
/// The orphans that its top process has inherited stay that one's children.
void detach_session(CriuFiles& files);

}  // namespace ckpt
