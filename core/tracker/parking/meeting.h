#pragma once

#include <chrono>
#include <climits>

#include "core/tracker/parking/protocol.h"

namespace ckpt::parking {

inline constexpr const char* kDefaultHostSocket = "/run/ckpt-arbiter/socket";
inline constexpr const char* kSocketName = "arbiter";
/// What ps shows for a user's own.
inline constexpr const char* kArbiterName = "ckpt-arbiter";
/// The host's arbiter leaves its socket behind if it is killed, and gets this long to come back.
inline constexpr std::chrono::seconds kHostArbiterPatience(3);
inline constexpr std::chrono::milliseconds kArbiterStartInterval(500);

/// Where a user's jobs find their arbiter: the host's if root runs one, and otherwise their own, in
/// a directory that only they can enter. The tracker and ckpt both use it, so it needs only libc.
struct Meeting {
  using Text = std::array<char, PATH_MAX>;

  /// From the variables of protocol.h, as `look_up` gives them. It returns null for an unset one.
  template <typename LookUp>
  Meeting(uid_t its_user, LookUp look_up) : user(its_user) {
    fill(look_up(variable::kHostSocket), look_up(variable::kDirectory), look_up(variable::kSpill),
         look_up(variable::kProgram));
  }

  /// These return a connected socket that never blocks, or -1 with errno set.
  int connect_to_host() const;
  int connect() const;
  /// Starts the user's own arbiter, as an orphan and with no SIGCHLD, and does not wait for it to
  /// listen. It ends at once if there is one already. Does nothing without a `program`.
  void start_arbiter() const;

  uid_t user;
  Text host_socket{};
  Text directory{};
  Text spill{};
  Text program{};

 private:
  void fill(const char* its_host_socket, const char* its_directory, const char* its_spill,
            const char* its_program);
};

/// Makes it if it is missing. False, with errno set, unless it is then a directory that is this
/// user's alone.
bool make_own_directory(const char* path);

}  // namespace ckpt::parking
