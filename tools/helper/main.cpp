// Picks the program that this one file is to be: by its name, or by the part that ckpt has started
// it for.

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "core/base/log.h"
#include "core/criu/run.h"
#include "core/engine/device/holder.h"
#include "core/engine/self_test.h"
#include "core/resources/attachments/feeder.h"
#include "core/resources/sockets/kept_connections.h"
#include "tools/ckpt/cuda_checkpoint.h"
#include "tools/ckpt/program.h"
#include "tools/oci/criu_stand_in.h"
#include "tools/oci/runtime.h"
#include "tools/service/arbitrate.h"
#include "tools/service/arrival.h"

namespace ckpt {
namespace {

// With a standard stream closed, the next file opened would get the messages.
void ensure_standard_streams() {
  for (int fd = 0; fd <= STDERR_FILENO; ++fd) {
    if (::fcntl(fd, F_GETFD) < 0) ::open("/dev/null", O_RDWR);
  }
}

// ckpt starts itself again for each of these parts, and tells it which by a variable.
constexpr std::array kHelpers = {
    run_as_init,   run_as_criu_hook, run_as_self_test_subject, run_as_holder,
    run_as_keeper, run_as_feeder,    service::run_as_arrival,  service::run_as_own_arbiter};

int run_program(std::span<char*> words) {
  ensure_standard_streams();
  for (const auto run_as_helper : kHelpers) {
    if (const std::optional<int> status = run_as_helper()) return *status;
  }
  const Path name = Path(words.empty() ? "" : words[0]).filename();
  if (name == "cuda-checkpoint") return run_as_cuda_checkpoint(words);
  if (name == "criu") return run_as_criu(words);
  if (name == "ckpt-runtime") return run_as_runtime(words);
  return run_as_ckpt(words);
}

}  // namespace
}  // namespace ckpt

int main(int argc, char** argv) {
  const std::span<char*> words(argv, static_cast<std::size_t>(argc));
  try {
    return ckpt::run_program(words);
  } catch (...) {
    const ckpt::service::Result result{.error = ckpt::current_error()};
    const bool json =
        std::find(words.begin(), words.end(), std::string_view("--json")) != words.end();
    ckpt::print({}, result, {json});
    return result.exit_code();
  }
}
