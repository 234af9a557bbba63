#include "tools/ckpt/job_environment.h"

#include <unistd.h>

#include "core/base/error.h"
#include "core/os/subprocess.h"
#include "core/tracker/protocol.h"

namespace ckpt {

std::map<std::string, std::string> job_defaults(bool is_tracked) {
  std::map<std::string, std::string> defaults = {
      {"UV_USE_IO_URING", "0"},
      // Addresses on the loopback interface are the same wherever the job is restored.
      {"GLOO_SOCKET_IFNAME", "lo"},
      {"NCCL_SOCKET_IFNAME", "lo"},
      // Its watchdog would take the pause for a hang, and abort the job.
      {"TORCH_NCCL_ENABLE_MONITORING", "0"}};
  if (!is_tracked) return defaults;
  // These keep the ranks on one node clear of what cannot be restored, or would not outlast a
  // pause.
  defaults.insert({{"NCCL_NVLS_ENABLE", "0"},
                   {"TORCH_SYMM_MEM_DISABLE_MULTICAST", "1"},
                   {"VLLM_ALLREDUCE_USE_SYMM_MEM", "0"},
                   {"NCCL_MNNVL_ENABLE", "0"},
                   {"NCCL_IB_DISABLE", "1"},
                   {"NCCL_NET_PLUGIN", "none"},
                   {"NCCL_RAS_ENABLE", "0"},
                   {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "604800"}});
  return defaults;
}

Path tracker_library() {
  Path library = own_program().parent_path().parent_path() / "lib/ckpt" / tracker::kLibraryName;
  if (::access(library.c_str(), R_OK) != 0) {
    throw Error(Outcome::kRefused, os_error("read " + library.string(), errno).what(),
                "Install ckpt again, with the lib folder beside its bin folder.", "bad-path");
  }
  if (library.string().find_first_of(" :") != std::string::npos) {
    throw Error(Outcome::kRefused, "LD_PRELOAD cannot name " + library.string(),
                "Install ckpt where the path has no space and no colon.", "bad-path");
  }
  return library;
}

// Last, so that other preloads still see the job's calls as the job makes them.
std::string preloads_with(const std::string& preloads, const Path& tracker) {
  std::string others;
  for (const std::string_view other : split(preloads, " :")) {
    if (Path(other).filename() != tracker::kLibraryName) others += std::string(other) + ":";
  }
  return others + tracker.string();
}

}  // namespace ckpt
