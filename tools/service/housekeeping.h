#pragma once

#include "tools/service/execute.h"

// The verbs that work on all that a location stands for: a snapshot, a series, or a folder of both.
namespace ckpt::service {

void list_snapshots(const Wiring& wiring, const List& verb);
void delete_snapshots(const Wiring& wiring, const Delete& verb);
void prune_snapshots(const Wiring& wiring, const Prune& verb);

}  // namespace ckpt::service
