// io_uring instances, which CRIU cannot dump.

#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace io_uring {

void check_descriptor(const SaveCheck& check, const OpenFile& file) {
  if (file.target != "anon_inode:[io_uring]") return;
  check.blockers.add(undumpable(
      file, "an io_uring", "Start the job with `ckpt run -- COMMAND`, which turns io_uring off."));
}

}  // namespace io_uring

const Kind kIoUring = {.check_descriptor = io_uring::check_descriptor};

}  // namespace ckpt::kinds
