#include "io/occupant.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include "io/claim.h"
#include "io/directory_reader.h"
#include "io/layout.h"

namespace ckpt {
namespace {

bool is_manifest(const Path& file) {
  std::string start(40, '\0');
  const UniqueFd fd = try_open(file, O_RDONLY | O_NONBLOCK);
  return ::pread(fd.get(), start.data(), start.size(), 0) > 0 &&
         start.find("\"ckpt\"") != std::string::npos;
}

}  // namespace

Occupant::Occupant(const Path& location) {
  bool has_lapsed_claim = false;
  for (const std::string& entry : list_directory(location)) {
    if (is_staging_name(entry) ||
        ((is_ignorable_name(entry) || is_leftover(location, entry)) && is_mount_point(location)))
      continue;
    if (is_claim_file_name(entry)) {
      const std::optional<Claim> claim = Claim::read(location / entry);
      has_lapsed_claim = claim && claim->has_lapsed();
      if (has_lapsed_claim) continue;
      is_claimed = true;
      const pid_t pid = claim && !claim->processes.empty() ? claim->processes[0].pid : 0;
      protection = {
          0,
          fmt::format("{} is in use for process {}, and may hold its only GPU state",
                      location.string(), pid),
          fmt::format("Choose another destination. If that job runs or has ended, delete {}.",
                      entry),
          "in-use"};
    } else if (entry == kManifestName ? is_manifest(location / entry) : is_data_file_name(entry)) {
      has_snapshot = true;
    } else {
      foreign_entry = entry;
    }
  }
  if (protection || has_lapsed_claim || !has_snapshot) return;
  // The first release left no claim.
  if (try_read_manifest(location).value_or(Manifest()).kind == SnapshotKind::kGpuState) {
    protection = {0, location.string() + " holds the GPU state of a suspended job",
                  "Choose another destination. If that job has ended, remove the directory.",
                  "in-use"};
  }
}

bool is_our_file_name(const std::string& name) {
  return name == kManifestName || name == kPreviousManifestName || is_data_file_name(name) ||
         is_claim_file_name(name);
}

}  // namespace ckpt
