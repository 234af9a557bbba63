#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>

// The simulated GPUs are a directory, $SIM_GPU_DIR. Each process's device memory is files in its
// dev/, and tests steer them with more files:
//
//   name, driver, total         what each GPU is
//   count, first-uuid           how many there are; the number that GPU 0's UUID ends in
//   seen                        how many of them a new process can open, as in a container
//   peer-group                  NVML grants peer access only within groups of this many neighbours
//   occupied, occupied-N        bytes that other programs hold of GPU 0, and of GPU N
//   occupy-after-checkpoint     becomes `occupied` when a Checkpoint ends
//   hide-processes              NVML lists no process
//   mig-N, broken-N             GPU N is divided by MIG, or does not answer
//   state                       what GetState answers, whatever the truth
//   busy                        a kernel is running, so Lock times out
//   fail-<Call>                 the next such call or kernel launch answers this error code
//   hold-<Call>-<PID>           that process's checkpoint call waits while this file exists
//   exclusive                   the compute mode: Restore fails beside another process's context
//   bad-encoder                 the encode kernel gets a bit wrong
//   bad-decoder                 the next decode kernel does
//   copy-delay-us               slows each copy
//   hold-<Call>                 such a call waits: Checkpoint and Restore halfway through
//   touch-image                 the driver writes to its image without memcpy
//   restore-backwards           Restore reads the image out of order
//   stray-write                 a byte of mapped memory changes as that memory is exported
//   pinned-elsewhere            the GPU has another address for registered memory than the CPU
//   preemption                  see preemption.h; a process then has the files trap-handler-ID and
//                               preemption-mode-ID while the GPU can interrupt it
//   unknown-orders              a new context's trap handler is set in some other way
//   orders-read-early           the GPU has read a copy before anything can replace it
//   mode-ignored                the kernel module takes a preemption mode, and does not set it
//
// Every checkpoint call is appended to `calls`, and the size of every payload that a kernel
// writes or reads to `encoded` or `decoded`. For each of those, `places` gets the host's number for
// the GPU, and the first and last CPU that the launching thread could use.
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

inline void wait_while_held(const std::string& call) {
  while (has("hold-" + call)) ::usleep(1000);
}

inline std::string text(const std::string& name, const std::string& otherwise) {
  std::string line;
  return std::getline(std::ifstream(directory() / name), line) ? line : otherwise;
}

inline std::uint64_t number(const std::string& name, std::uint64_t otherwise = 0) {
  return std::stoull(text(name, std::to_string(otherwise)));
}

inline std::uint64_t total_bytes() { return number("total", std::uint64_t{16} << 30U); }

inline unsigned gpu_count() { return static_cast<unsigned>(number("count", 1)); }

/// UUIDs differ in their last byte only.
inline unsigned uuid_of(unsigned gpu) {
  return static_cast<unsigned>(number("first-uuid", 1)) + gpu;
}

/// What a process calls itself, in whichever PID namespace it is: "<namespace>-<PID there>".
inline std::string identity_of(const std::string& process) {
  struct stat space {};
  if (::stat(("/proc/" + process + "/ns/pid").c_str(), &space) != 0) return "";
  std::ifstream status("/proc/" + process + "/status");
  std::string id;
  // NSpid comes later, but gVisor has none.
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("Pid:") || line.starts_with("NSpid:"))
      id = line.substr(line.rfind('\t') + 1);
  }
  return std::to_string(space.st_ino) + "-" + id;
}

inline std::filesystem::path memory_file(unsigned gpu, const std::string& identity) {
  return directory() / "dev" / ("nvidia-vram-" + std::to_string(gpu) + "-" + identity);
}

/// The control that holds the bytes which a process has opened of others.
inline std::string imports_of(const std::string& process) {
  return "imports-" + identity_of(process);
}

inline void count_import(std::uint64_t bytes, bool is_opened) {
  const std::string control = imports_of("self");
  const std::uint64_t total = is_opened ? number(control) + bytes : number(control) - bytes;
  // In one step, since ckpt may be reading it.
  const std::filesystem::path draft = directory() / (control + ".new");
  std::ofstream(draft) << total << '\n';
  std::filesystem::rename(draft, directory() / control);
  if (total == 0) std::filesystem::remove(directory() / control);
}

inline std::string mapped_file_prefix(unsigned gpu) {
  return "nvidia-mapped-" + std::to_string(gpu) + "-";
}

/// The memory from cuMemCreate in the files that start with `prefix`. Whoever has such memory has a
/// lock on its file, so one without a lock is free.
inline std::uint64_t mapped_bytes(const std::string& prefix) {
  std::uint64_t total = 0;
  std::error_code gone;
  for (const auto& entry : std::filesystem::directory_iterator(directory() / "dev", gone)) {
    if (!entry.path().filename().string().starts_with(prefix)) continue;
    const int fd = ::open(entry.path().c_str(), O_RDONLY | O_CLOEXEC);
    struct stat file {};
    if (::flock(fd, LOCK_EX | LOCK_NB) == 0) {
      ::unlink(entry.path().c_str());
    } else if (::fstat(fd, &file) == 0) {
      total += file.st_size;
    }
    ::close(fd);
  }
  return total;
}

/// Device memory in use, by process, without that from cuMemCreate. That of a process that has
/// ended is free.
inline std::map<unsigned, std::uint64_t> users(unsigned gpu) {
  std::map<unsigned, std::uint64_t> found;
  std::error_code gone;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", gone)) {
    const std::string pid = entry.path().filename();
    if (std::isdigit(pid[0]) == 0 || !std::filesystem::exists(entry.path() / "exe", gone)) continue;
    const std::uintmax_t size =
        std::filesystem::file_size(memory_file(gpu, identity_of(pid)), gone);
    if (!gone) found[std::stoul(pid)] = size + kContextBytes;
  }
  return found;
}

inline std::uint64_t free_bytes(unsigned gpu) {
  std::uint64_t used = number(gpu == 0 ? "occupied" : "occupied-" + std::to_string(gpu));
  used += mapped_bytes(mapped_file_prefix(gpu));
  for (const auto& [pid, bytes] : users(gpu)) used += bytes + kHiddenBytes;
  return used < total_bytes() ? total_bytes() - used : 0;
}

/// Like /dev/nvidiactl, a device that CRIU cannot dump.
inline int open_control_device() {
  const std::filesystem::path path = directory() / "dev/nvidiactl";
  ::mkdir(path.parent_path().c_str(), 0777);
  ::mknod(path.c_str(), S_IFCHR | 0666, makedev(10, 237));  // the loop devices' control
  return ::open(path.c_str(), O_RDONLY | O_CREAT | O_CLOEXEC, 0666);
}

}  // namespace sim
