#pragma once

#include <cstddef>
#include <cstdint>

// How the probe gives ckpt a copy-on-write copy of a frozen process's memory. For each process:
//
//   probe: its PID, as CRIU knows it       ckpt: a byte, 1 if it wants a copy
//   probe: a byte, 1 if it could fork, and then the fork's /proc/PID/mem and /proc/PID/pagemap
//   ckpt:  a count of 64 bits, and so many ascending Ranges, which CRIU is not to dump
//
// If the socket closes at any point, CRIU dumps all of the process.
namespace ckpt::probe {

/// CRIU's end of a stream socket. Without one, nothing is forked.
inline constexpr int kForkSocket = 4;
inline constexpr const char* kForkVariable = "CKPT_PROBE_FORKS";

struct Range {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
};

}  // namespace ckpt::probe
