#include "io/claim.h"

#include <fcntl.h>

#include "io/layout.h"

namespace ckpt {

std::optional<Claim> read_claim(const Path& file) {
  struct stat status {};
  if (::lstat(file.c_str(), &status) != 0 || !S_ISREG(status.st_mode) || !is_ours(status))
    return std::nullopt;
  return Claim::parse(read_text(file).value_or(""));
}

void write_claim(const Claim& claim, const Path& file) {
  const UniqueFd fd = open_file(file, O_WRONLY | O_CREAT | O_EXCL);
  write_all(fd.get(), text_bytes(claim.text()), file);
  sync_file(fd.get(), file);  // one that a crash left empty would never lapse
}

std::string claim_file_name(const std::string& id) { return id + ".claim"; }

bool is_claim_file_name(const std::string& name) {
  return name == claim_file_name(id_of_data_file(name)) &&
         is_data_file_name(pack_file_name(id_of_data_file(name), ""));
}

}  // namespace ckpt
