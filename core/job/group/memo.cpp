#include "core/job/group/memo.h"

#include <poll.h>
#include <sys/socket.h>

#include "core/format/json_fields.h"

namespace ckpt {

void MemoPipe::send(const Memo& memo) {
  unsent_ += to_json_value(memo).dump() + '\n';
  flush();
}

// Forks have both ends of the socket, so it never closes.
bool MemoPipe::flush() {
  if (unsent_.empty()) return true;
  const ssize_t sent = ::send(socket_, unsent_.data(), unsent_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent > 0) unsent_.erase(0, static_cast<std::size_t>(sent));
  return unsent_.empty();
}

std::optional<Memo> MemoPipe::receive() {
  std::array<char, 16 * kKiB> buffer;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  std::size_t end = 0;
  while ((end = unread_.find('\n')) == std::string::npos) {
    const ssize_t got = ::recv(socket_, buffer.data(), buffer.size(), MSG_DONTWAIT);
    if (got <= 0) return std::nullopt;
    unread_.append(buffer.data(), static_cast<std::size_t>(got));
  }
  // A worker that is killed may leave half a line, which the next one's would continue.
  std::optional<Memo> memo = try_parse_as<Memo>(std::string_view(unread_).substr(0, end));
  unread_.erase(0, end + 1);
  return memo ? memo : receive();
}

void MemoPipe::wait(Duration patience) const {
  pollfd watched{socket_, static_cast<short>(unsent_.empty() ? POLLIN : POLLIN | POLLOUT), 0};
  ::poll(&watched, 1, static_cast<int>(patience.count()));
}

}  // namespace ckpt
