#include "core/os/state_directory.h"

#include "core/base/wait.h"

namespace ckpt {
namespace {

constexpr const char* kExtension = ".lock";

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
    constexpr ino_t kOfHost = 0xeffffffc;  // PROC_PID_INIT_INO
    const ino_t ours = stat_of(Path("/proc/self/ns/pid")).st_ino;
    // gVisor may give each process another number for one namespace.
    const ino_t first = stat_of(Path("/proc/1/ns/pid")).st_ino;
    const bool is_known = ours != 0 && (first == 0 || first == ours);
    return is_known && ours != kOfHost ? "@" + std::to_string(ours) : "";
  }();
  return kTag;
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
