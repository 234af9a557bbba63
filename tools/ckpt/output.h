#pragma once

#include "tools/service/request.h"
#include "tools/service/result.h"

namespace ckpt {

struct Output {
  bool json = false;
  bool quiet = false;
  bool to_standard_error = false;  ///< Results too, and not only errors.
};

void print(const service::Verb& verb, const service::Result& result, const Output& output);

}  // namespace ckpt
