#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "core/base/log.h"
#include "core/criu/run.h"
#include "core/engine/device/holder.h"
#include "core/engine/self_test.h"
#include "core/process/kept_connections.h"
#include "tools/ckpt/containers/criu_stand_in.h"
#include "tools/ckpt/containers/runtime.h"
#include "tools/ckpt/cuda_checkpoint.h"
#include "tools/ckpt/execute.h"
#include "tools/ckpt/periodic.h"
#include "tools/ckpt/worker.h"

namespace ckpt {
namespace {

// With a standard stream closed, the next file opened would get the messages.
void ensure_standard_streams() {
  for (int fd = 0; fd <= STDERR_FILENO; ++fd) {
    if (::fcntl(fd, F_GETFD) < 0) ::open("/dev/null", O_RDWR);
  }
}

int run(std::span<char*> words) {
  if (words.size() > 1 && words[1] == std::string_view("run")) {
    run_job(words.subspan(2));
    return 0;
  }
  std::string help = "--help";
  if (words.size() > 1 && words[1] == std::string_view("help")) {
    std::rotate(words.begin() + 1, words.begin() + 2, words.end());
    words.back() = help.data();
    return run(words);
  }
  const std::optional<Invocation> invocation = parse_command_line(words);
  if (!invocation) return 0;
  if (invocation->verbose) log::set_level(log::Level::kVerbose);
  if (invocation->output.quiet) log::set_level(log::Level::kQuiet);
  // It selects GPUs for jobs. ckpt must see all that any job uses.
  ::unsetenv("CUDA_VISIBLE_DEVICES");

  if (invocation->arguments.every) return run_periodically(*invocation);
  if (invocation->command.kind == Command::Kind::kTouches) return run_in_worker(*invocation);
  const Result result = execute(*invocation);
  print(result, invocation->output);
  // No exit handlers: a thread may still be blocked in the driver.
  std::_Exit(result.exit_code());
}

}  // namespace
}  // namespace ckpt

int main(int argc, char** argv) {
  const std::span<char*> words(argv, static_cast<std::size_t>(argc));
  try {
    ckpt::ensure_standard_streams();
    if (const auto status = ckpt::run_as_init()) return *status;
    if (const auto status = ckpt::run_as_criu_hook()) return *status;
    if (const auto status = ckpt::run_as_self_test_subject()) return *status;
    if (const auto status = ckpt::run_as_holder()) return *status;
    if (const auto status = ckpt::run_as_keeper()) return *status;
    const ckpt::Path name = ckpt::Path(argc > 0 ? words[0] : "").filename();
    if (name == "cuda-checkpoint") return ckpt::run_as_cuda_checkpoint(words);
    if (name == "criu") return ckpt::run_as_criu(words);
    if (name == "ckpt-runtime") return ckpt::run_as_runtime(words);
    return ckpt::run(words);
  } catch (...) {
    const ckpt::Result result{.error = ckpt::current_error()};
    const bool json =
        std::find(words.begin(), words.end(), std::string_view("--json")) != words.end();
    ckpt::print(result, {json});
    return result.exit_code();
  }
}
