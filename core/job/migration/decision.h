#pragma once

#include "core/job/context.h"

// The decision that ends a migration, asked for by `migrate` or, in its stead, by `recover`.
namespace ckpt {

/// Says GO for a committed migration. Ends the job here and returns true if it runs at the peer;
/// brings it back if it never will. In doubt it throws kUnknown, and the job stays frozen.
bool conclude_migration(const Context& context, Journal& journal, MigrationTarget& peer);
/// Has the peer delete the snapshots of migration `id`, if it can be reached at once.
void forget_migration(const Context& context, const PeerAddress& peer,
                      const std::string& id) noexcept;

/// Says ABORT. False if the peer cannot be reached at once.
bool call_off_migration(const Context& context, const Journal& journal) noexcept;
/// Brings the job of a committed migration back here.
void withdraw_commit(const Context& context, Journal& journal);

}  // namespace ckpt
