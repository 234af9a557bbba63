#pragma once

#include <mutex>
#include <set>

#include "core/criu/pages.h"
#include "core/os/procfs.h"

namespace ckpt {

/// Copies of one snapshot must not draw the same keys. Cryptographic libraries take new seeds when
/// they notice a fork, and this makes a restore look like one to them. It changes only their marks,
/// so it needs no symbols, runs none of their code, and waits for none of their locks.
class RandomState {
 public:
  /// Looks for OpenSSL's generators in pages that are on their way to `address` of some process.
  /// Any thread may call this.
  void search(std::uint64_t address, Bytes pages);

  /// Once all pages have been searched and are in the processes, which must not be running.
  void renew(const MemoryPlan& plan, const PidMap& pids) const;

 private:
  std::mutex mutex_;
  std::set<std::uint64_t> places_;
};

}  // namespace ckpt
