#pragma once

#include <functional>

#include "core/container/spec.h"

namespace ckpt {

/// NVIDIA's older hook expects a container's /proc and /dev, and at a restore its runtime runs it
/// before CRIU has mounted either. So `run_hooks` gets stand-ins for both, at `root` in the mount
/// namespace of `pid`, which go again with all that was mounted there. Returns the device nodes
/// that the hook has given the container.
std::vector<DeviceNode> run_with_gpu_hook(pid_t pid, const Path& root,
                                          const std::function<void()>& run_hooks);

}  // namespace ckpt
