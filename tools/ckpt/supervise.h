#pragma once

#include "core/policy/group/group.h"
#include "tools/ckpt/command_line.h"
#include "tools/service/supervision/child_job.h"

// The two commands that write a series. Each returns the exit code. Call neither after starting a
// thread.
namespace ckpt {

/// What `ckpt run --to` is asked for.
struct Supervision {
  Invocation saves;  ///< With a plan, and with no PID.
  int notice = SIGTERM;
  std::optional<group::Membership> membership;  ///< If the job has other nodes.
};

/// `ckpt save --every`
int save_series(const Invocation& invocation);

/// `ckpt run --to`. `prepare` may throw. What it starts is no part of the job.
int keep_alive(const Supervision& supervision, const std::function<service::Command()>& prepare);

}  // namespace ckpt
