#pragma once

#include "tools/service/service.h"

namespace ckpt {

struct Output {
  bool json = false;
  bool quiet = false;
  bool to_standard_error = false;  ///< Results too, and not only errors.
};

void print(const service::Verb& verb, const service::Result& result, const Output& output);

/// service::run(), and then print(). A worker that outlives this process prints its own result.
service::Result run_and_print(const service::Request& request, const Output& output,
                              service::WorkersExit exit = service::WorkersExit::kAwaited);

}  // namespace ckpt
