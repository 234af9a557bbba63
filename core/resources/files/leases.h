#pragma once

#include <sys/stat.h>

#include <map>

namespace ckpt {

/// The leases that programs hold. Opening such a file sends its holder a signal, usually a fatal
/// one.
class Leases {
 public:
  Leases();

  bool would_break(const struct stat& status, bool by_writing) const;

 private:
  struct Lease {
    dev_t device = 0;
    bool is_exclusive = false;
  };

  std::multimap<ino_t, Lease> all_;
};

}  // namespace ckpt
