#pragma once

#include "tools/service/places.h"
#include "tools/service/request.h"
#include "tools/service/result.h"

namespace ckpt::service {

/// What a verb runs with.
struct Wiring : Context {
  const Settings& settings;
  LocalStorage& disks;
  SnapshotCache* cache;  ///< May be null.
  Result& result;
};

/// Wires the pipeline to its storage, and runs the verb with its hooks in this process.
Result execute(const Request& request);

/// The verb alone. Throws on failure.
void dispatch(const Wiring& wiring, const Verb& verb);

/// Serves until SIGINT or SIGTERM.
void serve(const Wiring& wiring, const Serve& verb);

}  // namespace ckpt::service
