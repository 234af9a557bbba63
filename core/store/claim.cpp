#include "core/store/claim.h"

#include <fmt/core.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>

#include "core/format/json_fields.h"

namespace ckpt {

Claim Claim::ours(const Path& location, std::vector<ProcessId> dependants) {
  utsname names{};
  ::uname(&names);
  dependants.push_back(status_or_blank(::getpid()).id);
  // Clones of one image can have either in common, but seldom both.
  const std::string host = names.nodename + (" " + read_text("/etc/machine-id").value_or(""));
  return {location.filename(), host, read_text("/proc/sys/kernel/random/boot_id").value_or(""),
          stat_of("/proc/self/ns/pid").st_ino, std::move(dependants)};
}

Claim Claim::of(ProcessId process) {
  Claim claim = ours({}, {});
  claim.processes = {process};
  return claim;
}

std::optional<Claim> Claim::parse(const std::string& text) {
  return has_modest_shape(text) ? try_parse_as<Claim>(text) : std::nullopt;
}

std::string Claim::text() const { return to_json_value(*this).dump(); }

bool Claim::is_of_this_host() const {
  const Claim here = ours({}, {});
  return boot == here.boot && pid_namespace == here.pid_namespace;
}

std::string Claim::describe() const {
  return fmt::format("process {} on {}", processes.empty() ? 0 : processes.back().pid, host_name());
}

bool Claim::has_lapsed() const {
  const Claim here = ours({}, {});
  if (boot != here.boot) return host == here.host;
  return pid_namespace == here.pid_namespace && std::ranges::none_of(processes, is_alive);
}

}  // namespace ckpt
