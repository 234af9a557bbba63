#include "io/claim.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <ctime>

#include "io/layout.h"

namespace ckpt {
namespace {

// Without a claim only age shows that the command is dead, and another host's clock may be off.
constexpr std::time_t kUnclaimedSecondsMax = 3600;

}  // namespace

std::optional<Claim> read_claim(const Path& file) {
  const struct stat status = lstat_of(file);
  if (!S_ISREG(status.st_mode) || !is_ours(status)) return std::nullopt;
  return Claim::parse(read_text(file).value_or(""));
}

void write_claim(const Claim& claim, const Path& file, const Path& staging) {
  const Path draft = staging / kClaimDraftName;
  const UniqueFd fd = open_file(draft, O_WRONLY | O_CREAT | O_EXCL);
  write_all(fd.get(), text_bytes(claim.text()), draft);
  sync_file(fd.get(), draft);
  if (::rename(draft.c_str(), file.c_str()) != 0) throw os_error("create " + file.string(), errno);
}

std::optional<Path> abandoned_directory(const Path& staging) {
  if (S_ISLNK(lstat_of(staging).st_mode)) return std::nullopt;
  const Path folder = staging.parent_path();
  const std::string file = claim_file_name(id_of_staging(staging.filename()));
  if (const auto claim = read_claim(staging / file)) {
    return claim->has_lapsed() ? std::optional(folder / claim->location_name) : std::nullopt;
  }
  // One that has swapped its name with the snapshot's directory left its claim there.
  for (const std::string& name : list_directory(folder)) {
    const auto claim = read_claim(folder / name / file);
    if (claim && claim->location_name == name && claim->has_lapsed()) return folder / name;
  }
  return std::nullopt;
}

void remove_if_void(const Path& staging) {
  const struct stat status = lstat_of(staging);
  if (!S_ISDIR(status.st_mode) || !is_ours(status) ||
      std::time(nullptr) - status.st_mtime < kUnclaimedSecondsMax)
    return;
  if (list_directory(staging) == std::vector<std::string>{kClaimDraftName})
    ::unlink((staging / kClaimDraftName).c_str());
  ::rmdir(staging.c_str());  // fails if it holds anything
}

std::string claim_file_name(const std::string& id) { return id + ".claim"; }

bool is_claim_file_name(const std::string& name) {
  return name == claim_file_name(id_of_data_file(name)) &&
         is_data_file_name(pack_file_name(id_of_data_file(name), ""));
}

}  // namespace ckpt
