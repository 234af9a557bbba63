#include "io/claim.h"

#include <fcntl.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>

#include "core/format/json_fields.h"
#include "io/layout.h"

namespace ckpt {

template <typename Visit>
void fields(Claim& claim, Visit visit) {
  visit("location", claim.location_name);
  visit("host", claim.host);
  visit("boot", claim.boot);
  visit("pid_namespace", claim.pid_namespace);
  visit("processes", claim.processes);
}

Claim Claim::ours(const Path& location, std::vector<ProcessId> dependants) {
  utsname names{};
  ::uname(&names);
  struct stat space {};
  ::stat("/proc/self/ns/pid", &space);
  dependants.push_back(process_status(::getpid()).value_or(ProcessStatus()).id);
  // Clones of one image can have either in common, but seldom both.
  const std::string host = names.nodename + (" " + read_text("/etc/machine-id").value_or(""));
  return {location.filename(), host, read_text("/proc/sys/kernel/random/boot_id").value_or(""),
          space.st_ino, std::move(dependants)};
}

std::optional<Claim> Claim::read(const Path& file) {
  struct stat status {};
  if (::lstat(file.c_str(), &status) != 0 || !S_ISREG(status.st_mode) || !is_ours(status))
    return std::nullopt;
  try {
    Claim claim;
    from_json_value(Json::parse(read_text(file).value_or("")), claim);
    return claim;
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

void Claim::write(const Path& file) const {
  const UniqueFd fd = open_file(file, O_WRONLY | O_CREAT | O_EXCL);
  write_all(fd.get(), text_bytes(to_json_value(*this).dump()), file);
  sync_file(fd.get(), file);  // one that a crash left empty would never lapse
}

bool Claim::has_lapsed() const {
  const Claim here = ours({}, {});
  if (boot != here.boot) return host == here.host;
  return pid_namespace == here.pid_namespace && std::ranges::none_of(processes, is_alive);
}

std::string claim_file_name(const std::string& id) { return id + ".claim"; }

bool is_claim_file_name(const std::string& name) {
  return name == claim_file_name(id_of_data_file(name)) &&
         is_data_file_name(pack_file_name(id_of_data_file(name), ""));
}

}  // namespace ckpt
