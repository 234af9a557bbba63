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
/// was written, and one of which the parent needs less than half.
Inheritance inherit(const Folder& parent, const Folder& child, const std::string& id,
                    bool is_encrypted);

}  // namespace ckpt::s3
