// The files that a restore writes to: the PID file, the redirections, and the job's logs.

#include <unistd.h>

#include <cerrno>

#include "core/resources/attachments/reattachment.h"
#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace outputs {

void check_restore(const RestoreCheck& check) {
  const Redirections& redirections = check.options.redirections;
  const auto refuse = [&](const Path& file, int error_number) {
    const Error error = os_error("write " + file.string(), error_number);
    check.blockers.add({0, error.what(),
                        "Give the path of a file, in a directory that you can write to.",
                        ErrorId::kBadPath});
  };
  for (const auto& file : {redirections.standard_output, redirections.standard_error}) {
    if (!file) continue;
    if (S_ISDIR(stat_of(*file).st_mode)) {
      refuse(*file, EISDIR);
    } else if (::access(file->c_str(), W_OK) != 0 &&
               ::access((file->parent_path() / "").c_str(), W_OK) != 0) {
      refuse(*file, errno);
    }
  }
  // This one is replaced, by way of a new file beside it.
  if (const std::optional<Path>& file = check.options.pid_file) {
    if (const mode_t mode = stat_of(*file).st_mode; mode != 0 && !S_ISREG(mode)) {
      check.blockers.add({0, "the PID file " + file->string() + " is not a regular file",
                          "Give another path. The command also prints the PID.",
                          ErrorId::kBadPath});
    } else if (::access((file->parent_path() / "").c_str(), W_OK) != 0) {
      refuse(*file, errno);
    }
  }
  check.blockers.add(logs_without_directory(check.manifest, redirections));
}

class Outputs final : public Rebuild {
 public:
  explicit Outputs(const RestoreScope& scope) : scope_(scope) {}

  void place(Namespaces::Plan& plan) override {
    plan.shown = create_output_files(scope_.manifest, scope_.options.redirections);
  }

 private:
  const RestoreScope& scope_;
};

}  // namespace outputs

const Kind kOutputs = {.check_restore = outputs::check_restore, .rebuild = make<outputs::Outputs>};

}  // namespace ckpt::kinds
