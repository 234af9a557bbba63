#pragma once

#include "core/base/file.h"
#include "core/criu/stand_ins.h"
#include "core/format/manifest.h"

namespace ckpt {

/// Adds what CRIU is to use for the manifest's remade files. `opened` gets the descriptors.
void stand_in_for_remade_files(const Manifest& manifest, StandIns& stand_ins,
                               std::vector<UniqueFd>& opened);

}  // namespace ckpt
