#pragma once

#include <sys/types.h>

#include <array>
#include <optional>
#include <span>
#include <string>

namespace ckpt {

struct SystemCall {
  const char* name = "";
  long number = 0;
  std::array<long, 6> arguments{};
};

/// Why the thread's seccomp filters might kill or signal it for one of `calls`, if they might. A
/// filter that merely makes a call fail is no objection. None of the calls is carried out.
std::optional<std::string> seccomp_objection(pid_t thread, std::span<const SystemCall> calls);

}  // namespace ckpt
