#pragma once

#include "core/base/blockers.h"
#include "core/container/setup.h"
#include "core/pipeline/pipeline.h"

// What a container's image holds. A tag can move, and a program need not keep open the code that it
// has read, so neither the image's name nor the job's open files tell whether it is the same.
namespace ckpt {

/// Whether the container may write to its root, though a snapshot would not hold what it wrote.
/// `root` is that of `spec`, with links resolved.
bool may_lose_changes(const ContainerSpec& spec, const Path& root);

/// The term for the content of the image of the container that has `root`. Nothing if its spec is
/// unknown, or if the digest by which that names the image says as much. Do not call it in a pause:
/// it reads each layer that this host has not read as it is now.
std::optional<KeyValue> image_term_of(Pipeline& pipeline, const Path& root);

/// Adds a blocker if `container` has that term, and the root with `setup` is of another image.
void check_image(Pipeline& pipeline, const ContainerInfo& container, const ContainerSetup& setup,
                 Blockers& blockers);

}  // namespace ckpt
