#pragma once

#include "core/resources/kind.h"

namespace ckpt::kinds {

/// Its steps are a save's. A restore builds a container at a site of its own.
extern const Kind kContainer;

}  // namespace ckpt::kinds
