#include "core/encryption/binding.h"

#include "core/store/collection.h"
#include "core/store/location.h"

namespace ckpt {
namespace {

// Empty for any other address. A bucket may be a replica of another, so its own name is left out.
std::string_view key_in_bucket(std::string_view address) {
  constexpr std::string_view kScheme = "s3://";
  if (!address.starts_with(kScheme)) return {};
  return address.substr(address.find('/', kScheme.size()));
}

// All series number their snapshots alike. On a server, the series is a part of the name.
bool is_in_a_folder_of_a_series(const Path& address) {
  return !address.native().starts_with("tcp://") &&
         !Collection(nullptr, "").series_in({{address.filename()}}).empty();
}

}  // namespace

std::string binding_for(const std::string& address) {
  // A pipe's reader chooses the name, and need not have the key.
  if (address == kPipeAddress) return "";
  return address.starts_with('/') && Path(address).filename() == kEngineDraftName ? "" : address;
}

bool may_be_at(const std::string& binding, const std::string& address) {
  if (binding.empty()) return true;
  if (!key_in_bucket(binding).empty() && !key_in_bucket(address).empty())
    return key_in_bucket(binding) == key_in_bucket(address);
  const Path written = binding;
  const Path found = address;
  return written.filename() == found.filename() &&
         (!is_in_a_folder_of_a_series(written) || !is_in_a_folder_of_a_series(found) ||
          written.parent_path().filename() == found.parent_path().filename());
}

}  // namespace ckpt
