#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <cstdlib>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/os/unix_socket.h"

namespace ckpt {

/// Sends `message` to a supervisor that speaks systemd's sd_notify protocol, if there is one.
inline void tell_systemd(const std::string& message) {
  const char* address = std::getenv("NOTIFY_SOCKET");
  if (address != nullptr && !send_datagram(address, message)) {
    log::note(os_error(fmt::format("notify the supervisor at {}", address), errno).what());
  }
}

}  // namespace ckpt
