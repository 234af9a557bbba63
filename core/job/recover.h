#pragma once

#include "core/job/context.h"
#include "core/job/journal.h"

// Getting a paused job running again. A failed command, `recover` and `resume` all take this one
// way, which starts from what it finds and so can be repeated.
namespace ckpt {

/// `ckpt recover`: finishes or undoes whatever was interrupted. Does nothing to a running job.
/// With `force`, a job that is frozen for a migration runs here, whatever its peer does.
void recover(const Context& context, pid_t pid, const std::optional<Path>& from, bool force);

/// `ckpt resume`. Until the driver is asked, a failure leaves the job suspended.
void resume(const Context& context, pid_t pid, const std::optional<Path>& from);

/// Brings the journal's job to running, and closes the journal. `from` overrides where the GPU's
/// state is looked for. If it throws kDied, the survivors run; otherwise the journal stays.
void bring_back(const Context& context, Journal& journal, const std::optional<Path>& from);

/// Kills the journal's processes, waits until they are gone, and closes the journal.
void end_job(Storage& storage, const Journal& journal);

/// Sends SIGSTOP to `processes`, which something holds still until `let_go`, and waits for it to
/// act.
void stop_processes(const std::vector<ProcessId>& processes, const std::function<void()>& let_go);

/// Says GO for a committed migration. Ends the job here and returns true if it runs at the peer;
/// brings it back if it never will. In doubt it throws kUnknown, and the job stays frozen.
bool conclude_migration(const Context& context, Journal& journal, Peer& peer);
/// Has the peer delete the snapshots of migration `id`, if it can be reached at once.
void forget_migration(const Context& context, const PeerAddress& peer,
                      const std::string& id) noexcept;

/// `error`, met while bringing a job back, as the user is to hear it.
Error as_paused(const Error& error, const Journal& journal);

}  // namespace ckpt
