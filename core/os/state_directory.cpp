#include "core/os/state_directory.h"

#include "core/base/wait.h"
#include "core/os/procfs.h"

namespace ckpt {
namespace {

constexpr const char* kExtension = ".lock";

constexpr ino_t kHostsPidNamespace = 0xeffffffc;  // PROC_PID_INIT_INO

std::string tag_for(ino_t pid_namespace) { return "@" + std::to_string(pid_namespace); }

Path overridden_or(const char* usual) {
  const std::string chosen = setting("CKPT_STATE_DIR");
  return chosen.empty() ? usual : std::filesystem::absolute(chosen);
}

Path lock_path(const std::string& name) { return state_directory() / (name + kExtension); }

}  // namespace

Path state_directory() { return overridden_or("/run/ckpt"); }
Path cache_directory() { return overridden_or("/var/cache/ckpt"); }

const std::string& pid_namespace_tag() {
  static const std::string kTag = [] {
    const ino_t ours = stat_of(Path("/proc/self/ns/pid")).st_ino;
    // gVisor may give each process another number for one namespace.
    const ino_t first = stat_of(Path("/proc/1/ns/pid")).st_ino;
    const bool is_known = ours != 0 && (first == 0 || first == ours);
    return is_known && ours != kHostsPidNamespace ? tag_for(ours) : "";
  }();
  return kTag;
}

bool has_pid_namespace_ended(const std::string& tag) {
  if (tag.empty() || stat_of(Path("/proc/self/ns/pid")).st_ino != kHostsPidNamespace) return false;
  // A namespace lasts as long as its first process, which we may not be allowed to look at.
  return std::ranges::none_of(all_processes(), [&](pid_t pid) {
    if (pid == 1 || inner_id(pid) != 1) return false;
    const ino_t theirs = stat_of(proc_path(pid, "ns/pid")).st_ino;
    return theirs == 0 || tag_for(theirs) == tag;
  });
}

Path host_cache_directory() {
  const std::string chosen = setting("CKPT_CACHE_DIR");
  return chosen.empty() ? "/var/cache/ckpt" : chosen;
}

std::optional<HostLock> HostLock::try_acquire(const std::string& name) {
  make_private_directory(state_directory());
  std::optional<LockFile> file = LockFile::try_acquire(lock_path(name));
  return file ? std::optional(HostLock(std::move(*file))) : std::nullopt;
}

HostLock HostLock::acquire(const std::string& name, std::string subject,
                           const Cancellation& cancellation) {
  for (WaitNotice notice(std::move(subject));; notice.tick()) {
    if (auto lock = try_acquire(name)) return std::move(*lock);
    cancellation.throw_if_requested();
    std::this_thread::sleep_for(kPollInterval);
  }
}

bool HostLock::is_held(const std::string& name) { return LockFile::is_held(lock_path(name)); }

void HostLock::sweep() {
  for (const Path file : list_directory(state_directory())) {
    if (file.extension() == kExtension) LockFile::sweep(state_directory() / file);
  }
}

}  // namespace ckpt
