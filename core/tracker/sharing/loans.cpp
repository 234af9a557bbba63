#include "core/tracker/sharing/loans.h"

#include <sys/random.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>

namespace ckpt::tracker {

LenderAddress::LenderAddress(std::uint64_t lender)
    : size(offsetof(sockaddr_un, sun_path) + 1 +
           std::snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "ckpt-gpu-%016" PRIx64,
                         lender)) {}

ucred peer_of(int socket) {
  ucred peer{0, ~uid_t{0}, ~gid_t{0}};
  socklen_t size = sizeof peer;
  ::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer;
}

std::uint64_t Partners::own_id() {
  while (status_.id == 0 && ::getrandom(&status_.id, sizeof status_.id, 0) < 0 && errno == EINTR) {
  }
  return status_.id;
}

Partner* Partners::add(const Partner& partner) {
  auto* entry = std::ranges::find(table_, 0U, &Partner::id);
  if (entry == table_.end()) return nullptr;
  *entry = partner;
  status_.partners = reinterpret_cast<std::uint64_t>(table_.data());
  status_.partner_count =
      std::max(status_.partner_count, static_cast<std::uint32_t>(entry - table_.begin() + 1));
  return entry;
}

}  // namespace ckpt::tracker
