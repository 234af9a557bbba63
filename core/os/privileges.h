#pragma once

namespace ckpt {

/// The capabilities that ckpt's work calls for.
struct Privileges {
  /// Those that this process has.
  static Privileges current();

  bool trace = false;   ///< CAP_SYS_PTRACE
  bool admin = false;   ///< CAP_SYS_ADMIN
  bool limits = false;  ///< CAP_SYS_RESOURCE
  bool clock = false;   ///< CAP_SYS_TIME
};

}  // namespace ckpt
