#pragma once

#include "core/base/error.h"
#include "core/base/file.h"
#include "core/base/units.h"
#include "core/format/manifest.h"

// Making sure that a restored job can listen where it did.
namespace ckpt {

/// A blocker for each address that is in use, or absent, in the calling thread's network namespace.
std::vector<Blocker> taken_addresses(const std::vector<Listener>& listeners);

/// Clears their ports of connections that have been closed, which taken_addresses() does not count.
/// Throws if that takes longer than `patience`.
void free_ports(const std::vector<Listener>& listeners, Duration patience);

bool is_socket_file(const Listener& listener);

/// The entry of a directory like /tmp that is this socket's file, or holds it and only other
/// sockets. A clone can do without the original's.
std::optional<Path> temporary_entry_of(const Listener& listener);

/// Makes the directories that socket files were in, which programs remove as they end.
void make_socket_directories(const std::vector<Listener>& listeners, uid_t owner);

}  // namespace ckpt
