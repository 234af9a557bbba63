#pragma once

#include "core/container/setup.h"
#include "core/resources/job_resources.h"

// The files of its image and its volumes that a container has open or mapped. They are known by
// their paths in the container.
namespace ckpt {

/// Call it while `job` still has its logs among its attachments.
std::vector<HeldFile> held_files_of_container(const JobResources& job);

/// As unusable_files, for the container of `manifest` with `setup`.
std::vector<Blocker> unusable_files_of_container(Pipeline& pipeline, const Manifest& manifest,
                                                 const ContainerSetup& setup);

}  // namespace ckpt
