#pragma once

#include <pthread.h>
#include <sched.h>

namespace ckpt {

/// Keeps `thread` on those of `cpus` that the caller may use, if there are any. Needs only libc.
inline void keep_on(pthread_t thread, const cpu_set_t& cpus) {
  cpu_set_t allowed;
  if (::sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  CPU_AND(&allowed, &allowed, &cpus);
  if (CPU_COUNT(&allowed) > 0) ::pthread_setaffinity_np(thread, sizeof allowed, &allowed);
}

}  // namespace ckpt
