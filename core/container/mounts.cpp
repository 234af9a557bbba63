#include "core/container/mounts.h"

#include <fcntl.h>
#include <linux/openat2.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>

#include "core/os/gpu_operator.h"
#include "core/os/namespaces.h"
#include "core/os/procfs.h"

namespace ckpt {
namespace {

// Empty if no path of ours leads there.
std::string source_of(const Mount& mount, pid_t pid, const std::vector<Mount>& ours) {
  struct stat theirs {};
  if (::stat(proc_path(pid, "root" + mount.point).c_str(), &theirs) != 0) return "";
  for (const Mount& candidate : ours) {
    if (candidate.device != mount.device ||
        (candidate.root != "/" && !lies_within(mount.root, candidate.root)))
      continue;
    const Path rest = Path(mount.root).lexically_relative(candidate.root);
    const Path path = rest == "." ? Path(candidate.point) : candidate.point / rest;
    if (inode_of(lstat_of(path)) == inode_of(theirs)) return path;
  }
  return "";
}

// The rest are the container's own, and CRIU mounts them anew.
bool is_from_host(const Mount& mount, pid_t pid, const std::vector<Mount>& ours,
                  const std::vector<Mount>& theirs) {
  if (mount.type == "cgroup2") return false;
  if (mount.type == "cgroup") return share_namespace(pid, ::getpid(), "cgroup");
  const bool is_of_a_namespace = mount.type == "proc" || mount.type == "sysfs" ||
                                 mount.type == "mqueue" || mount.type == "devpts";
  if (is_of_a_namespace && mount.root == "/") return false;
  if (std::ranges::count(ours, mount.device, &Mount::device) > 0) return true;
  // Some hooks bind this from a file system that they then take away.
  return is_of_gpu_driver(mount.point) && std::ranges::none_of(theirs, [&](const Mount& whole) {
           return whole.device == mount.device && whole.root == "/";
         });
}

// The rest of each of the overlay's options that starts with `prefix`.
std::vector<std::string> overlay_options(const Path& root, std::string_view prefix) {
  std::vector<std::string> values;
  for (const Mount& mount : mounts_of(::getpid())) {
    if (mount.point != root) continue;
    values.clear();  // it covers the mount before it
    if (mount.type != "overlay" || mount.root != "/") continue;
    for (const std::string_view option : split(mount.options, ",")) {
      if (option.starts_with(prefix))
        values.push_back(unescape_mount_text(option.substr(prefix.size())));
    }
  }
  return values;
}

}  // namespace

bool is_container(pid_t pid) {
  const pid_t us = ::getpid();
  return inner_id(pid) == 1 && !share_namespace(pid, us, "pid") &&
         !share_namespace(pid, us, "mnt") && share_namespace(pid, us, "user") &&
         !is_same_file(proc_path(pid, "root"), "/");
}

ContainerInfo describe_container(pid_t pid) {
  const std::vector<Mount> ours = mounts_of(::getpid());
  ContainerInfo container{.has_own_network = !share_namespace(pid, ::getpid(), "net")};
  const std::vector<Mount> theirs = mounts_of(pid);
  for (const Mount& mount : theirs) {
    if (mount.point == "/") {
      container.root = source_of(mount, pid, ours);
    } else if (is_from_host(mount, pid, ours, theirs)) {
      container.mounts.push_back({mount.point, source_of(mount, pid, ours)});
    }
  }
  return container;
}

std::string shared_memory_of(const ContainerInfo& container) {
  const auto mount = std::ranges::find(container.mounts, "/dev/shm", &KeyValue::key);
  return mount != container.mounts.end() && mount->value != "/dev/shm" ? mount->value : "";
}

std::optional<Path> upper_directory_of(const Path& root) {
  const std::vector<std::string> given = overlay_options(root, "upperdir=");
  return given.empty() ? std::nullopt : std::optional<Path>(given[0]);
}

std::vector<Path> lower_directories_of(const Path& root) {
  // To keep the options of many layers short, container engines name them from the directory of all
  // layers.
  const Path store = upper_directory_of(root).value_or("").parent_path().parent_path();
  std::vector<Path> layers;
  for (const std::string& list : overlay_options(root, "lowerdir=")) {
    for (const std::string_view layer : split(list, ":")) layers.push_back(store / layer);
  }
  for (const std::string& layer : overlay_options(root, "lowerdir+="))
    layers.push_back(store / layer);
  return layers;
}

bool hides_lower_layers(const Path& directory) {
  char opaque = 0;
  ::lgetxattr(directory.c_str(), "trusted.overlay.opaque", &opaque, 1);
  return opaque == 'y' ||
         ::lgetxattr(directory.c_str(), "trusted.overlay.redirect", nullptr, 0) > 0;
}

UniqueFd open_within(const UniqueFd& root, const Path& path, int flags) {
  const open_how how{.flags = static_cast<std::uint64_t>(flags | O_CLOEXEC),
                     .resolve = RESOLVE_IN_ROOT | RESOLVE_NO_MAGICLINKS};
  return UniqueFd(
      static_cast<int>(::syscall(SYS_openat2, root.get(), path.c_str(), &how, sizeof how)));
}

bool is_of_gpu_driver(const Path& path) {
  const std::string name = path.filename();
  const auto is_under = [&](const char* top) { return lies_within(path.native(), top); };
  if (is_under("/proc/driver/nvidia") || path.native().starts_with("/dev/nvidia") ||
      is_under("/lib/firmware/nvidia") || is_under("/usr/lib/firmware/nvidia") ||
      is_under("/run/nvidia-persistenced") || is_under("/run/nvidia-fabricmanager"))
    return true;
  const bool is_library = name.find(".so") != std::string::npos &&
                          (name.starts_with("libcuda") || name.starts_with("libnv") ||
                           name.find("_nvidia.") != std::string::npos);
  return (is_under("/usr") || is_under("/lib") || is_under("/lib64")) &&
         (is_library || name.starts_with("nvidia-"));
}

bool is_hosts_gpu_driver(std::string_view source) {
  return is_of_gpu_driver(
      source.substr(lies_within(source, kOperatorsRoot) ? kOperatorsRoot.size() : 0));
}

}  // namespace ckpt
