#pragma once

#include <string_view>

namespace ckpt {

/// NVIDIA's GPU Operator keeps the driver under a root of its own, with its device nodes.
inline constexpr std::string_view kOperatorsRoot = "/run/nvidia/driver";

}  // namespace ckpt
