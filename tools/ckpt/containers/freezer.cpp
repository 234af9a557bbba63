#include "tools/ckpt/containers/freezer.h"

#include <fcntl.h>

#include "core/base/log.h"
#include "core/base/wait.h"

namespace ckpt {

void Thaw::set(const std::string& state) const {
  write_all(open_file(control_.value().file, O_WRONLY).get(), text_bytes(state), "the freezer");
}

Thaw::~Thaw() {
  if (!control_) return;
  try {
    // A runtime takes a cgroup that is still freezing for one that runs.
    for (int tries = 0; tries < 500; ++tries) {
      set(control_->frozen);
      if (read_text(control_->file) != "FREEZING\n") return;
      std::this_thread::sleep_for(kPollInterval);
    }
  } catch (const Error& error) {
    log::detail(error.what());  // the container has ended
  }
}

}  // namespace ckpt
