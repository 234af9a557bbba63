#include "tools/ckpt/job_environment.h"

#include <unistd.h>

#include <cstring>

#include "core/base/error.h"
#include "core/os/subprocess.h"
#include "core/tracker/protocol.h"

namespace ckpt {

std::map<std::string, std::string> job_defaults(const Launch& launch, bool is_tracked) {
  const Launch::Nodes nodes = launch.nodes();
  const auto mentions = [&](const char* name, const char* word) {
    return launch.variables.contains(name) &&
           ::strcasestr(launch.variables.at(name).c_str(), word) != nullptr;
  };
  std::map<std::string, std::string> defaults = {
      {"UV_USE_IO_URING", "0"},
      // Its watchdog would take the pause for a hang, and abort the job.
      {"TORCH_NCCL_ENABLE_MONITORING", "0"}};
  // Addresses on the loopback interface are the same wherever the job is restored.
  if (nodes == Launch::Nodes::kOne)
    defaults.insert({{"GLOO_SOCKET_IFNAME", "lo"}, {"NCCL_SOCKET_IFNAME", "lo"}});
  if (!is_tracked) return defaults;

  // These keep the ranks clear of what cannot be restored, or would not outlast a pause. Each is
  // left out where the job could not start with it.
  defaults.insert({{"VLLM_ALLREDUCE_USE_SYMM_MEM", "0"},
                   {"NCCL_MNNVL_ENABLE", "0"},
                   {"NCCL_RAS_ENABLE", "0"},
                   {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "604800"}});
  if (!mentions("NCCL_ALGO", "NVLS") || mentions("NCCL_ALGO", "^"))
    defaults.insert({"NCCL_NVLS_ENABLE", "0"});
  // FlashInfer's default all-reduce uses PyTorch's multicast memory without asking whether there is
  // any, and vLLM refuses the other one across nodes.
  if (nodes != Launch::Nodes::kSeveral && !mentions("VLLM_FLASHINFER_ALLREDUCE_BACKEND", "mnnvl") &&
      !mentions("VLLM_FLASHINFER_ALLREDUCE_BACKEND", "auto")) {
    defaults.insert({{"TORCH_SYMM_MEM_DISABLE_MULTICAST", "1"},
                     {"VLLM_FLASHINFER_ALLREDUCE_BACKEND", "trtllm"}});
  }
  if (!launch.variables.contains("NCCL_NET") || mentions("NCCL_NET", "Socket"))
    defaults.insert({{"NCCL_IB_DISABLE", "1"}, {"NCCL_NET_PLUGIN", "none"}});
  // InfiniBand devices are named with a port, as mlx5_0:1 is.
  if (!mentions("UCX_NET_DEVICES", ":")) defaults.insert({"UCX_TLS", "^ib"});
  return defaults;
}

Path tracker_library() {
  Path library = own_program().parent_path().parent_path() / "lib/ckpt" / tracker::kLibraryName;
  if (::access(library.c_str(), R_OK) != 0) {
    throw Error(Outcome::kRefused, os_error("read " + library.string(), errno).what(),
                "Install ckpt again, with the lib folder beside its bin folder.",
                ErrorId::kBadPath);
  }
  if (library.string().find_first_of(" :") != std::string::npos) {
    throw Error(Outcome::kRefused, "LD_PRELOAD cannot name " + library.string(),
                "Install ckpt where the path has no space and no colon.", ErrorId::kBadPath);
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
