#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>

// The simulated GPU is a directory, $SIM_GPU_DIR. Each process's device memory is a file in it, and
// tests steer it with more files:
//
//   name, uuid, driver, total   what the GPU is
//   occupied                    bytes that other programs hold
//   occupy-after-checkpoint     becomes `occupied` when a Checkpoint ends
//   hide-processes              NVML lists no process
//   busy                        a kernel is running, so Lock times out
//   fail-<Call>                 the next such call answers this error code
//   copy-delay-us               slows each copy
//   touch-image                 the driver writes to its image without memcpy
//   restore-backwards           Restore reads the image out of order
//
// Every checkpoint call is appended to `calls`.
namespace sim {

/// What a context costs besides the job's allocations.
inline constexpr std::uint64_t kContextBytes = 5 * 1024 * 1024 + 12345;

/// What each process takes of the GPU beyond what NVML puts down to it.
inline constexpr std::uint64_t kHiddenBytes = std::uint64_t{7} << 20U;

inline std::filesystem::path directory() {
  const char* path = std::getenv("SIM_GPU_DIR");
  return path != nullptr ? path : "/nonexistent";
}

inline bool has(const std::string& name) {
  return ::access((directory() / name).c_str(), F_OK) == 0;
}

inline std::string text(const std::string& name, const std::string& otherwise) {
  std::string line;
  return std::getline(std::ifstream(directory() / name), line) ? line : otherwise;
}

inline std::uint64_t number(const std::string& name, std::uint64_t otherwise = 0) {
  return std::stoull(text(name, std::to_string(otherwise)));
}

inline std::uint64_t total_bytes() { return number("total", std::uint64_t{16} << 30U); }

/// Device memory in use, by process. That of a process that has ended is free.
inline std::map<unsigned, std::uint64_t> users() {
  std::map<unsigned, std::uint64_t> found;
  std::error_code gone;
  for (const auto& entry : std::filesystem::directory_iterator(directory(), gone)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with("vram-")) continue;
    const std::uintmax_t size = entry.file_size(gone);
    if (!gone && ::access(("/proc/" + name.substr(5) + "/exe").c_str(), F_OK) == 0) {
      found[std::stoul(name.substr(5))] = size + kContextBytes;
    }
  }
  return found;
}

inline std::uint64_t free_bytes() {
  std::uint64_t used = number("occupied");
  for (const auto& [pid, bytes] : users()) used += bytes + kHiddenBytes;
  return used < total_bytes() ? total_bytes() - used : 0;
}

}  // namespace sim
