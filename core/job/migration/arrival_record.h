#pragma once

#include "core/job/context.h"

// A migration's outcome at its target. It is kept in a small file, the record, so that every
// later server gives the same answer.
namespace ckpt {

/// Starts the record of a migration that has not been heard of. False if there is one already.
bool expect_arrival(const Context& context, const Path& record);

/// Leaves the frozen job of `journal` to await its decision. Throws if it was called off meanwhile.
void complete_arrival(const Context& context, Journal& journal);

bool is_called_off(const Path& record);

/// The journal of the job that awaits this decision.
std::optional<Journal> find_arrival(const Context& context, const Path& record);

/// As MigrationTarget::decide.
Decision decide_arrival(const Context& context, const Path& record, bool go);

}  // namespace ckpt
