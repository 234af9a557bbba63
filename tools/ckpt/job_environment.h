#pragma once

#include <map>

#include "core/base/file.h"
#include "tools/ckpt/launch.h"

// The variables that make a job fit to be saved.
namespace ckpt {

/// For those that the user has not set.
std::map<std::string, std::string> job_defaults(const Launch& launch, bool is_tracked);

/// Refuses if it is missing, or if LD_PRELOAD could not name it.
Path tracker_library();
/// A value for LD_PRELOAD, with no other tracker.
std::string preloads_with(const std::string& preloads, const Path& tracker);

}  // namespace ckpt
