#include "transport/s3/parent.h"

#include <fmt/core.h>

#include <set>

#include "core/base/log.h"
#include "core/format/index.h"
#include "transport/s3/download.h"

namespace ckpt::s3 {
namespace {

// Such as for a policy without s3:GetObject, an archived pack, or a store that cannot copy.
void unless_refused(const Folder& parent, const std::function<void()>& copying) {
  try {
    copying();
  } catch (const Error& error) {
    if (error.id() == ErrorId::kInterrupted || error.id() == ErrorId::kPeerUnreachable) throw;
    log::note(fmt::format("what cannot be copied from {} is stored anew: {}", parent.address(),
                          error.what()));
  }
}

bool copies_only_on_condition(const Folder& child, const std::string& id) {
  Bucket& bucket = child.bucket();
  const std::string probe = child.key_of(id + "-probe.pack");
  if (!bucket.copy(bucket.options().name + "/" + child.key_of(claim_name(id)), kNoSuchEtag, probe))
    return true;
  bucket.erase(probe);
  return false;
}

}  // namespace

std::string voucher_for(const Notary& notary, const Manifest& manifest, Bytes index) {
  std::string facts;
  for (const PackInfo& pack : manifest.packs)
    facts += fmt::format("{} {} {}\n", pack.bytes, pack.etag.size(), pack.etag);
  return notary.voucher_for(text_bytes(facts.append("\n").append(text_of(index))));
}

Inheritance inherit(const Folder& parent, const Folder& child, const std::string& id,
                    const Notary* notary) {
  Snapshot snapshot;
  try {
    snapshot = open_folder(parent);
  } catch (const Error& error) {
    if (error.id() == ErrorId::kInterrupted || error.id() == ErrorId::kPeerUnreachable) throw;
    log::note(fmt::format("nothing is reused from {}: {}", parent.address(), error.what()));
    return {};
  }
  const Manifest& manifest = snapshot.manifest;
  if (manifest.sealed.empty() != (notary == nullptr)) return {};
  if (notary != nullptr &&
      manifest.voucher !=
          voucher_for(*notary, manifest, serialize_index(snapshot.chunks.extents))) {
    log::note(fmt::format("nothing is reused from {}: the key does not vouch for its packs",
                          parent.address()));
    return {};
  }
  bool can_copy = false;
  unless_refused(parent, [&] {
    can_copy = copies_only_on_condition(child, id);
    if (can_copy) return;
    log::note(fmt::format("nothing is reused from {}: the store would copy a pack that has changed",
                          parent.address()));
  });
  if (!can_copy) return {};
  const std::vector<PackInfo>& packs = manifest.packs;
  std::vector<std::uint64_t> needed(packs.size());
  std::set<RecordLocation> seen;
  for (const Extent& extent : snapshot.chunks.extents) {
    if (!extent.is_zero() && seen.insert(extent.record).second)
      needed[extent.record.pack] += extent.record.bytes;
  }

  Inheritance taken{std::vector<PackInfo>(packs.size())};
  const auto copy_pack = [&](std::size_t i) {
    if (2 * needed[i] <= packs[i].bytes || packs[i].etag.empty()) return;
    const std::string name = fmt::format("{}-shared-{:05}.pack", id, i);
    const std::string from = parent.bucket().options().name + "/" + parent.key_of(packs[i].name);
    if (const auto etag = child.bucket().copy(from, packs[i].etag, child.key_of(name))) {
      taken.packs[i] = {name, packs[i].bytes, true, *etag};
    } else {
      log::note(parent.address() + " has changed; what cannot be reused from it is stored anew");
    }
  };
  unless_refused(parent, [&] { child.bucket().for_each(packs.size(), copy_pack); });
  for (const Extent& extent : snapshot.chunks.extents) {
    if (!extent.is_zero() && taken.packs[extent.record.pack].shared)
      taken.chunks.emplace(extent.hash, extent);
  }
  return taken;
}

}  // namespace ckpt::s3
