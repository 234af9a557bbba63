#include "core/container/gpu_hook.h"

#include <fcntl.h>
#include <sys/mount.h>
#include <unistd.h>

#include "core/base/error.h"
#include "core/container/mounts.h"
#include "core/os/mounts.h"
#include "core/os/namespaces.h"
#include "core/os/procfs.h"

namespace ckpt {

std::vector<DeviceNode> run_with_gpu_hook(pid_t pid, const Path& root,
                                          const std::function<void()>& run_hooks) {
  const auto must = [](int result) {
    if (result != 0) throw os_error("mount what NVIDIA's hook needs", errno);
  };
  // After a failure the namespace ends, with these mounts.
  const Namespaces namespaces = Namespaces::of(pid);
  namespaces.run([&] {
    must(::mount(root.c_str(), root.c_str(), nullptr, MS_BIND | MS_REC, nullptr));
    must(::mount(nullptr, root.c_str(), nullptr, MS_PRIVATE | MS_REC, nullptr));
    for (const auto& [name, type] : {std::pair("proc", "proc"), std::pair("dev", "tmpfs")}) {
      // The image could have a link there.
      const UniqueFd place = try_open_without_links(root / name, O_PATH | O_DIRECTORY);
      must(place ? ::fchdir(place.get()) : -1);
      must(::mount(type, ".", type, 0, nullptr));
    }
  });
  run_hooks();

  std::vector<DeviceNode> nodes;
  for (const Mount& mount : mounts_of(pid)) {
    if (!lies_within(mount.point, (root / "dev").native())) continue;
    const struct stat node = stat_of(proc_path(pid, "root" + mount.point));
    if (!S_ISCHR(node.st_mode)) continue;
    nodes.push_back({mount.point.substr(root.native().size()), node.st_mode, node.st_rdev,
                     node.st_uid, node.st_gid});
  }
  namespaces.run([&] { must(::umount2(root.c_str(), MNT_DETACH)); });
  return nodes;
}

}  // namespace ckpt
