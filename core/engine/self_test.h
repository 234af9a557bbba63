#pragma once

#include <optional>
#include <string>

#include "core/gpu/gpu_host.h"

// The stream engine rests on how one driver build happens to treat its image, so each build must
// prove itself on a throwaway process before a job is trusted to it.
namespace ckpt {

/// Why the stream engine must not be used with this host's driver, or nothing if it may. A verdict
/// is kept for each pair of driver and agent; a test that could not be run is not.
std::optional<std::string> objection_to_streaming(GpuHost& host, const Inventory& inventory,
                                                  const Cancellation& cancellation);

/// The self-test starts this program again as its throwaway process. If that is why it runs, this
/// plays that part and returns its exit status.
std::optional<int> run_as_self_test_subject();

}  // namespace ckpt
