#pragma once

#include <nlohmann/json_fwd.hpp>

#include "core/container/spec.h"

namespace ckpt {

/// One of a spec's mounts.
nlohmann::json read_only_bind(const Path& source, const Path& destination);

/// Changes the bundle's spec as `ckpt run --track` would, but for the filter of io_uring, which
/// would replace the pod's own. If the image's programs could not load the tracker, and so would
/// not start, they do not get it, and it returns what the image has or lacks.
std::string add_tracker(const Path& bundle, const ContainerSpec& spec, bool is_part_of_group);

}  // namespace ckpt
