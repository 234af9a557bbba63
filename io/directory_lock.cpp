#include "io/directory_lock.h"

#include <fcntl.h>
#include <fmt/core.h>

#include "core/base/wait.h"
#include "io/layout.h"

namespace ckpt {
namespace {

// A holder only renames and deletes files, and a paused job may be waiting.
constexpr Duration kPatience = std::chrono::seconds(10);

}  // namespace

DirectoryLock::DirectoryLock(const Path& directory) {
  for (WaitNotice notice("another command to finish with " + directory.string());
       !try_acquire(directory); notice.tick()) {
    if (notice.stalled_for() > kPatience) {
      throw Error(Outcome::kUndone,
                  fmt::format("another process keeps {} locked", (directory / kLockName).string()),
                  "Let it finish or end it, on whichever host it runs, and try again.",
                  ErrorId::kInUse);
    }
    std::this_thread::sleep_for(kPollInterval);
  }
}

Path DirectoryLock::pinned() const { return fmt::format("/proc/self/fd/{}/", directory_.get()); }

bool DirectoryLock::try_acquire(const Path& directory) {
  directory_ = try_open(directory, O_RDONLY | O_DIRECTORY);
  if (!directory_) return true;
  // Its last holder may have put another directory in its place, or removed it.
  const auto is_in_place = [&] { return is_same_file(pinned(), directory); };
  try {
    std::optional<LockFile> file = LockFile::try_acquire(pinned() / kLockName);
    if (!file || !is_in_place()) return false;
    file_.emplace(std::move(*file));
    return true;
  } catch (const Error& error) {
    if (!is_in_place()) return false;
    throw Error(error.outcome(), fmt::format("in {}: {}", directory.string(), error.what()),
                error.remedy(), error.id());
  }
}

}  // namespace ckpt
