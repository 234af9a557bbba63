#pragma once

#include "tools/service/request.h"
#include "tools/service/result.h"

namespace ckpt {

/// What a verb that has succeeded says to people.
struct Text {
  std::string lines;
  bool is_answer = false;  ///< --quiet keeps it.
};

/// Also logs what else a restore has done.
Text text_for(const service::Verb& verb, const service::Result& result);

}  // namespace ckpt
