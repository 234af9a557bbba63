// The files that a restore writes to: the PID file, the redirections, and the job's logs.

#include <unistd.h>

#include <cerrno>

#include "core/process/kinds/table.h"

namespace ckpt::kinds {
namespace {

void check_restore(const RestoreCheck& check) {
  const Redirections& redirections = check.site.redirections;
  for (const auto& file :
       {check.site.pid_file, redirections.standard_output, redirections.standard_error}) {
    if (!file || ::access(file->c_str(), W_OK) == 0 ||
        ::access(file->parent_path().c_str(), W_OK) == 0)
      continue;
    const Error error = os_error("write " + file->string(), errno);
    check.blockers.add({0, error.what(), error.remedy()});
  }
  check.blockers.add(logs_without_directory(check.manifest, redirections));
}

}  // namespace

const Kind kOutputs = {.check_restore = check_restore};

}  // namespace ckpt::kinds
