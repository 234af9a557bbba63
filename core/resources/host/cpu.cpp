// The instruction sets by which the job may have chosen its code.

#include <algorithm>

#include "core/os/host.h"
#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace cpu {

void check_restore(const RestoreCheck& check) {
  const Manifest& manifest = check.manifest;
  const HostInfo here = describe_host();
  std::string missing;
  for (const std::string& feature : manifest.host.cpu_features) {
    if (std::ranges::count(here.cpu_features, feature) == 0) missing += " " + feature;
  }
  if (missing.empty()) return;
  check.blockers.add(
      {0,
       fmt::format("the job was saved on the CPU \"{}\", and this host's \"{}\" lacks{}",
                   manifest.host.cpu, here.cpu, missing),
       "Restore on a host with the same CPU, or a newer one.", ErrorId::kCpuMismatch});
}

}  // namespace cpu

const Kind kCpu = {.check_restore = cpu::check_restore};

}  // namespace ckpt::kinds
