#pragma once

#include "transport/s3/folder.h"

namespace ckpt::s3 {

/// What a new snapshot has taken over from an earlier one.
struct Inheritance {
  std::vector<PackInfo> packs;
  std::map<Hash, Extent> chunks;  ///< Their records lie in `packs`.
};

/// Has the store copy the packs of `parent` into `child`, for the writing `id`. Each snapshot thus
/// owns all its objects, and nothing is uploaded. It leaves out a pack that has changed since it
/// was written, and one of which the parent needs less than half. With a `notary`, the parent must
/// have its voucher; without one, it must be plain.
Inheritance inherit(const Folder& parent, const Folder& child, const std::string& id,
                    const Notary* notary);

/// For a manifest whose packs have their ETags, and its index. A store gives a changed pack another
/// ETag, so this lets a child trust the packs without downloading them.
std::string voucher_for(const Notary& notary, const Manifest& manifest, Bytes index);

}  // namespace ckpt::s3
