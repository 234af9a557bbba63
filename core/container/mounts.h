#pragma once

#include "core/base/file.h"
#include "core/format/manifest.h"
#include "core/os/mounts.h"

// What a container has from its host, as seen from there.
namespace ckpt {

/// Whether it is the first process of a container that ckpt can save from here.
bool is_container(pid_t pid);

/// Its root, its mounts from the host, and its network. The root is empty if we cannot reach it.
ContainerInfo describe_container(pid_t pid);

/// The directory that a container engine has made for its /dev/shm. Empty if it has its own, or the
/// host's.
std::string shared_memory_of(const ContainerInfo& container);

/// Where the changes to `root` are, if that is an overlay.
std::optional<Path> upper_directory_of(const Path& root);
/// Its other layers, the top one first. None if it is no overlay.
std::vector<Path> lower_directories_of(const Path& root);
/// Whether nothing shows through this directory of a layer, of what those below have at its path.
bool hides_lower_layers(const Path& directory);

/// As try_open, with links resolved as in a container whose root is `root`.
UniqueFd open_within(const UniqueFd& root, const Path& path, int flags);

/// Whether NVIDIA's toolkit puts the host's driver or devices at this path in a container.
bool is_of_gpu_driver(const Path& path);
/// The same for the source of such a mount.
bool is_hosts_gpu_driver(std::string_view source);

}  // namespace ckpt
