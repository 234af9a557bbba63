#pragma once

#include "core/process/resources.h"

// The files of its image and its volumes that a container has open or mapped. They are known by
// their paths in the container.
namespace ckpt {

/// Call it while `job` still has its logs among its attachments.
std::vector<HeldFile> held_files_of_container(const JobResources& job);

/// As unusable_files, for the container of `manifest` at `site`.
std::vector<Blocker> unusable_files_of_container(Pipeline& pipeline, const Manifest& manifest,
                                                 const ContainerSite& site);

}  // namespace ckpt
