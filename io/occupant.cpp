#include "io/occupant.h"

#include <fcntl.h>
#include <fmt/core.h>

#include <algorithm>

#include "core/format/manifest.h"
#include "io/claim.h"
#include "io/layout.h"

namespace ckpt {
namespace {

// Empty if the file is not ckpt's. Throws if a read fails, which says nothing of what it is.
std::string manifest_text(const Path& file) {
  const UniqueFd fd = try_open(file, O_RDONLY | O_NONBLOCK);
  if (!fd || !S_ISREG(stat_of(file).st_mode)) return "";
  std::string text(std::min(file_size(fd.get(), file), kManifestBytesMax), '\0');
  text.resize(read_at(fd.get(), 0, std::as_writable_bytes(std::span(text)), file));
  return text.substr(0, 40).find("\"ckpt\"") == std::string::npos ? "" : text;
}

bool describes_gpu_state(const std::string& manifest) {
  try {
    return parse_manifest(manifest, kManifestName).kind == SnapshotKind::kGpuState;
  } catch (const Error&) {
    return false;  // a damaged snapshot may be replaced
  }
}

}  // namespace

Occupant::Occupant(const Path& directory) {
  const std::string manifest = manifest_text(directory / kManifestName);
  bool has_lapsed_claim = false;
  for (const std::string& entry : list_directory(directory)) {
    if (is_staging_name(entry) || is_lock_name(entry) ||
        ((is_ignorable_name(entry) || is_leftover(directory, entry)) && is_mount_point(directory)))
      continue;
    if (is_claim_file_name(entry)) {
      const std::optional<Claim> claim = read_claim(directory / entry);
      has_lapsed_claim = claim && claim->has_lapsed();
      if (has_lapsed_claim) continue;
      is_claimed = true;
      const pid_t pid = claim && !claim->processes.empty() ? claim->processes[0].pid : 0;
      protection = {
          0,
          fmt::format("{} is in use for process {}, and may hold its only GPU state",
                      directory.string(), pid),
          fmt::format("Choose another destination. If that job runs or has ended, delete {}.",
                      entry),
          ErrorId::kInUse};
    } else if (entry == kManifestName ? !manifest.empty() : is_data_file_name(entry)) {
      has_snapshot = true;
    } else {
      foreign_entry = entry;
    }
  }
  if (protection || has_lapsed_claim || !has_snapshot) return;
  // The state of a job that the first release suspended has no claim.
  if (describes_gpu_state(manifest)) {
    protection = {0, directory.string() + " holds the GPU state of a suspended job",
                  "Choose another destination. If that job has ended, remove the directory.",
                  ErrorId::kInUse};
  }
}

bool is_our_file_name(const std::string& name) {
  return name == kManifestName || name == kPreviousManifestName || name == kClaimDraftName ||
         is_data_file_name(name) || is_claim_file_name(name) || is_lock_name(name);
}

}  // namespace ckpt
