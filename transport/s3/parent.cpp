#include "transport/s3/parent.h"

#include <fmt/core.h>

#include <set>

#include "core/base/log.h"
#include "transport/s3/download.h"

namespace ckpt::s3 {

Inheritance inherit(const Folder& parent, const Folder& child, const std::string& id,
                    bool is_encrypted) {
  Snapshot snapshot;
  try {
    snapshot = open_folder(parent);
  } catch (const Error& error) {
    if (error.id() == "interrupted" || error.id() == "peer-unreachable") throw;
    log::note(fmt::format("nothing is reused from {}: {}", parent.address(), error.what()));
    return {};
  }
  if (snapshot.manifest.sealed.empty() == is_encrypted) return {};
  const std::vector<PackInfo>& packs = snapshot.manifest.packs;
  std::vector<std::uint64_t> needed(packs.size());
  std::set<RecordLocation> seen;
  for (const Extent& extent : snapshot.chunks.extents) {
    if (!extent.is_zero() && seen.insert(extent.record).second)
      needed[extent.record.pack] += extent.record.bytes;
  }

  Inheritance taken{std::vector<PackInfo>(packs.size())};
  child.bucket().for_each(packs.size(), [&](std::size_t i) {
    if (2 * needed[i] <= packs[i].bytes || packs[i].etag.empty()) return;
    const std::string name = fmt::format("{}-shared-{:05}.pack", id, i);
    const std::string from = parent.bucket().options().name + "/" + parent.key_of(packs[i].name);
    if (const auto etag = child.bucket().copy(from, packs[i].etag, child.key_of(name))) {
      taken.packs[i] = {name, packs[i].bytes, true, *etag};
    } else {
      log::note(parent.address() + " has changed; what cannot be reused from it is stored anew");
    }
  });
  for (const Extent& extent : snapshot.chunks.extents) {
    if (!extent.is_zero() && taken.packs[extent.record.pack].shared)
      taken.chunks.emplace(extent.hash, extent);
  }
  return taken;
}

}  // namespace ckpt::s3
