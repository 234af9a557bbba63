#pragma once

#include <string>

#include "core/criu/pages.h"

// A descriptor can be waiting in a Unix socket. CRIU sends it again by its number in the process
// that has the sending end, but from the process whose end comes later in files.img. If those
// differ, the receiver silently gets some other file. And if another process has yet to open that
// file for the sender, CRIU silently drops the message.
namespace ckpt {

/// Whether the two functions below need this file.
bool describes_passed_descriptors(const std::string& name);

/// Throws if no order would do: descriptors are on their way in both directions, or another process
/// holds one of them, or its other end.
void check_passed_descriptors(const CriuFiles& files);

/// Moves the sending ends to the end of files.img.
void put_senders_last(CriuFiles& files);

}  // namespace ckpt
