#pragma once

#include "core/job/context.h"
#include "core/job/journal.h"

// Getting a paused job running again. A failed command, `recover` and `resume` all take this one
// way, which starts from what it finds and so can be repeated.
namespace ckpt {

/// Brings the journal's job to running, and closes the journal. `from` overrides where the GPU's
/// state is looked for. If it throws kDied, the survivors run; otherwise the journal stays.
void bring_back(const Context& context, Journal& journal, const std::optional<Path>& from);

/// `error`, met while bringing a job back, as the user is to hear it.
Error as_paused(const Error& error, const Journal& journal);

}  // namespace ckpt
