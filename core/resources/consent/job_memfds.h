#pragma once

#include <string_view>
#include <vector>

#include "core/base/file.h"

namespace ckpt {

/// Our own description of a memfd by which a job speaks to ckpt. Its locks end with it, or with us.
struct JobMemfd {
  pid_t owner = 0;  ///< The first process of the tree that has it open.
  UniqueFd fd;

  /// Sets or clears a lock without waiting. A `length` of 0 has no end.
  bool set_lock(short type, off_t start, off_t length) const;
};

/// Each memfd called `name` that a process of `tree` has open, once.
std::vector<JobMemfd> open_job_memfds(const std::vector<pid_t>& tree, std::string_view name);

/// What the link of such a memfd reads in /proc.
std::string memfd_link(std::string_view name);

}  // namespace ckpt
