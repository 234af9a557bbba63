#pragma once

#include "core/criu/run.h"
#include "core/criu/stand_ins.h"
#include "core/format/manifest.h"

// What a restore and its trial share: CRIU's options, and the changes that its files need.
namespace ckpt {

/// Whether mend_files reads or changes this file.
bool is_mended(const std::string& name);

/// Makes the files of the job that `manifest` describes fit to be restored.
void mend_files(CriuFiles& files, const Manifest& manifest, const StandIns& stand_ins);

/// Keeps CRIU from refusing a needed file for its mode, which ckpt's checks have judged.
void forget_modes(CriuFiles& files, const Manifest& manifest);

/// CRIU waits at its hook once the processes exist, and later leaves them stopped.
CriuRun::Options restore_options(const Path& directory, const Manifest& manifest,
                                 const StandIns& stand_ins,
                                 const std::vector<std::string>& container_options);

}  // namespace ckpt
