// A simulated libcuda.so.1. It copies what driver 580 was seen to do: a thread in the job carries
// out the checkpoint calls, maps one populated image, and moves the GPU's memory through it with
// memcpy and memmove, in uneven sizes and not quite in order. See sim_gpu.h for its controls.

#include <poll.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <csignal>
#include <cstring>
#include <mutex>
#include <set>
#include <span>
#include <thread>
#include <vector>

#include "tests/sim/sim_gpu.h"

namespace sim {
namespace {

constexpr std::uint64_t kMiB = 1U << 20U;
constexpr std::uint64_t kDeviceBase = std::uint64_t{1} << 48U;
constexpr std::uint64_t kAddressSpace = std::uint64_t{64} << 30U;

enum Status : int {
  kOk = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialized = 3,
  kNoDevice = 100,
  kOperatingSystem = 304,
  kIllegalState = 401,
  kNotReady = 600,
  kNotSupported = 801,
};
enum State : int { kRunning, kLocked, kCheckpointed };
enum Call : int { kLock, kCheckpoint, kRestore, kUnlock, kGetState, kGetThread };
constexpr std::array kCallNames = {"Lock",   "Checkpoint", "Restore",
                                   "Unlock", "GetState",   "GetThread"};

struct Message {
  int code = 0;  // a Call, then a Status
  int value = 0;
  std::array<std::uint8_t, 256> moves{};  // by the last byte of a UUID: that of its new one
};

struct RestoreArguments {
  const std::array<std::uint8_t, 32>* pairs;
  unsigned pair_count;
};

struct Range {
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};

// Mostly 2 MiB, and never aligned to that; the last ones not even to 64 bytes.
std::vector<Range> copies_for(std::uint64_t total) {
  constexpr std::array<std::uint64_t, 8> kSizes = {4096,     2 * kMiB, 2 * kMiB, 6'000'000,
                                                   2 * kMiB, 2 * kMiB, 2 * kMiB, 2 * kMiB};
  std::vector<Range> copies;
  for (std::uint64_t offset = 0; offset < total; offset += copies.back().size) {
    const std::uint64_t size = total - offset < 3 * kMiB ? 700'001 : kSizes[copies.size() % 8];
    copies.push_back({offset, std::min(size, total - offset)});
  }
  return copies;
}

template <typename Operation>
int with_address(Operation operation, int socket, pid_t pid) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::string name = "sim-cuda-" + std::to_string(pid);
  name.copy(&address.sun_path[1], name.size());
  return operation(socket, reinterpret_cast<sockaddr*>(&address),
                   offsetof(sockaddr_un, sun_path) + 1 + name.size());
}

class Context {
 public:
  explicit Context(unsigned gpu)
      : gpu_(gpu), listener_(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
    if (with_address(::bind, listener_, ::getpid()) != 0 || ::listen(listener_, 16) != 0)
      std::abort();
    open_device();
    std::thread([this] { serve(); }).detach();
  }

  int allocate(std::uint64_t* pointer, std::uint64_t size, bool managed) {
    const auto running = wait_until_running();
    size = (size + 511) / 512 * 512;
    if (size > free_bytes(gpu_)) return kOutOfMemory;
    *pointer = kDeviceBase + used_;
    used_ += size;
    managed_ = managed_ || managed;
    std::filesystem::resize_file(device_file(), used_);
    return kOk;
  }

  template <typename Access>
  int access(std::uint64_t pointer, Access use) {
    const auto running = wait_until_running();
    use(device_ + (pointer - kDeviceBase));
    return kOk;
  }

 private:
  std::filesystem::path device_file() const { return memory_file(gpu_, identity_of("self")); }

  std::unique_lock<std::mutex> wait_until_running() {
    std::unique_lock lock(mutex_);
    unlocked_.wait(lock, [this] { return state_ == kRunning; });
    return lock;
  }

  void open_device() {
    undumpable_ = open_control_device();
    const int fd = ::open(device_file().c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    if (fd < 0 || ::ftruncate(fd, static_cast<off_t>(used_)) != 0) std::abort();
    device_ = static_cast<char*>(
        ::mmap(nullptr, kAddressSpace, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
    ::close(fd);
  }

  void close_device() {
    ::munmap(device_, kAddressSpace);
    ::unlink(device_file().c_str());
    if (undumpable_ >= 0) ::close(undumpable_);
  }

  void serve() {
    for (;;) {
      pollfd watched{listener_, POLLIN, 0};
      if (::poll(&watched, 1, -1) <= 0) continue;
      const int connection = ::accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC);
      Message message;
      if (::recv(connection, &message, sizeof message, MSG_WAITALL) == sizeof message) {
        message.code = carry_out(static_cast<Call>(message.code), message);
        ::send(connection, &message, sizeof message, MSG_NOSIGNAL);
      }
      ::shutdown(connection, SHUT_RDWR);  // a child that was forked meanwhile has it too
      ::close(connection);
    }
  }

  int carry_out(Call call, Message& message) {
    int& value = message.value;
    const std::string name = kCallNames.at(call);
    std::ofstream(directory() / "calls", std::ios::app) << name << '\n';
    const auto failure = static_cast<int>(number("fail-" + name));
    if (failure != 0 && ::unlink((directory() / ("fail-" + name)).c_str()) == 0) return failure;
    if (call == kGetState || call == kGetThread) {
      value = call == kGetState ? state_ : ::gettid();
      return kOk;
    }
    constexpr std::array kNeeds = {kRunning, kLocked, kCheckpointed, kLocked};
    constexpr std::array kLeaves = {kLocked, kCheckpointed, kLocked, kRunning};
    if (state_ != kNeeds.at(call)) return kIllegalState;
    const int status = call == kLock         ? wait_for_kernels(value)
                       : call == kCheckpoint ? checkpoint()
                       : call == kRestore    ? restore(message)
                                             : kOk;
    if (status != kOk) return status;
    const std::lock_guard lock(mutex_);
    state_ = kLeaves.at(call);
    unlocked_.notify_all();
    return kOk;
  }

  static int wait_for_kernels(int timeout_ms) {
    for (int waited = 0; has("busy"); waited += 10) {
      if (timeout_ms != 0 && waited >= timeout_ms) return kNotReady;
      ::usleep(10'000);
    }
    return kOk;
  }

  // The part of a range of the image that mirrors device memory; the rest is the context's zeros.
  std::uint64_t device_part(Range range) const {
    return range.offset < used_ ? std::min(range.size, used_ - range.offset) : 0;
  }

  int checkpoint() {
    if (managed_) return kNotSupported;
    seen_.clear();
    for (unsigned gpu = 0; gpu < gpu_count(); ++gpu) seen_.push_back(uuid_of(gpu));
    const std::uint64_t size = used_ + kContextBytes;
    void* image = ::mmap(nullptr, size, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (image == MAP_FAILED) return kOutOfMemory;
    image_ = static_cast<char*>(image);
    if (has("touch-image")) *static_cast<volatile char*>(image_) = 1;

    std::vector<Range> copies = copies_for(size);
    for (std::size_t i = 4; i + 1 < copies.size(); i += 9) std::swap(copies[i], copies[i + 1]);
    std::vector<char> staging(6'000'000, 'x');
    // Overwritten by the copies that follow, across the end of one of them.
    std::memcpy(image_ + 1000, staging.data(), 10'000);
    const auto delay = static_cast<useconds_t>(number("copy-delay-us"));
    for (const Range& copy : copies) {
      std::fill_n(staging.begin(), copy.size, 0);
      std::copy_n(device_ + copy.offset, device_part(copy), staging.begin());
      (copy.size == 2 * kMiB ? std::memcpy(image_ + copy.offset, staging.data(), copy.size)
                             : std::memmove(image_ + copy.offset, staging.data(), copy.size));
      if (delay > 0) ::usleep(delay);
    }
    close_device();
    ::rename((directory() / "occupy-after-checkpoint").c_str(), (directory() / "occupied").c_str());
    return kOk;
  }

  // Every GPU that the process could see needs a place of its own.
  bool follow_map(const Message& message) {
    std::set<unsigned> places;
    for (const unsigned uuid : seen_) {
      places.insert((message.value == 0 ? uuid : message.moves.at(uuid)) - uuid_of(0));
    }
    if (places.size() != seen_.size() || *places.rbegin() >= gpu_count()) return false;
    gpu_ = (message.value == 0 ? seen_[gpu_] : message.moves.at(seen_[gpu_])) - uuid_of(0);
    return true;
  }

  int restore(const Message& message) {
    if (has(imports_of("self")) || (!lost_ && !follow_map(message))) return kInvalidValue;
    const std::uint64_t size = used_ + kContextBytes;
    if (lost_) return kOperatingSystem;
    lost_ = size + kHiddenBytes > free_bytes(gpu_);
    if (lost_) return kOutOfMemory;
    open_device();
    std::vector<Range> copies = copies_for(size);
    if (has("restore-backwards")) std::reverse(copies.begin(), copies.end());
    std::vector<char> staging(6'000'000);
    const auto delay = static_cast<useconds_t>(number("copy-delay-us"));
    for (const Range& copy : copies) {
      std::memcpy(staging.data(), image_ + copy.offset, copy.size);
      const auto context = staging.begin() + static_cast<std::ptrdiff_t>(device_part(copy));
      std::copy(staging.begin(), context, device_ + copy.offset);
      if (std::any_of(context, staging.begin() + static_cast<std::ptrdiff_t>(copy.size),
                      [](char byte) { return byte != 0; })) {
        std::abort();
      }
      if (delay > 0) ::usleep(delay);
    }
    ::munmap(image_, size);
    return kOk;
  }

  unsigned gpu_;
  std::vector<unsigned> seen_;
  int listener_;
  int undumpable_ = -1;
  std::mutex mutex_;
  std::condition_variable unlocked_;
  State state_ = kRunning;
  char* device_ = nullptr;
  char* image_ = nullptr;
  std::uint64_t used_ = 0;
  bool managed_ = false;
  bool lost_ = false;
};

bool initialized = false;
Context* context = nullptr;

// A socket in the process's network namespace.
int socket_beside(pid_t pid) {
  const int ours = ::open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC);
  const int theirs =
      ::open(("/proc/" + std::to_string(pid) + "/ns/net").c_str(), O_RDONLY | O_CLOEXEC);
  ::setns(theirs, CLONE_NEWNET);
  const int socket = ::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  ::setns(ours, CLONE_NEWNET);
  ::close(ours);
  ::close(theirs);
  return socket;
}

// The name may belong to a process with the same PID in another namespace.
bool is_served_by(int socket, pid_t pid) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return ::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.pid == pid;
}

int ask(pid_t pid, Message message, int* answer = nullptr) {
  if (!initialized && message.code != kGetState) return kNotInitialized;
  const std::string identity = identity_of(std::to_string(pid));
  if (identity.empty()) return kOperatingSystem;
  const int socket = socket_beside(pid);
  int status = kNotInitialized;
  if (with_address(::connect, socket, std::stoi(identity.substr(identity.find('-') + 1))) == 0 &&
      is_served_by(socket, pid)) {
    ::send(socket, &message, sizeof message, MSG_NOSIGNAL);
    // One byte more than is sent, so that this returns only once the job has closed its end.
    std::array<Message, 2> reply{};
    const bool answered =
        ::recv(socket, reply.data(), sizeof message + 1, MSG_WAITALL) == sizeof message;
    status = answered ? reply[0].code : kOperatingSystem;
    if (answer != nullptr) *answer = reply[0].value;
  }
  ::close(socket);
  return status;
}

}  // namespace

extern "C" {

int cuInit(unsigned /*flags*/) {
  std::ofstream(directory() / "calls", std::ios::app) << "cuInit\n";
  initialized = has("");
  return initialized ? kOk : kNoDevice;
}

int cuGetErrorName(int status, const char** name) {
  *name = status == kOutOfMemory ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_SIMULATED";
  return kOk;
}

int cuDevicePrimaryCtxRetain(void** handle, int gpu) {
  if (context == nullptr && free_bytes(gpu) < kContextBytes) return kOutOfMemory;
  if (context == nullptr) context = new Context(gpu);
  *handle = context;
  return kOk;
}

int cuCtxSetCurrent(void* /*handle*/) { return kOk; }

int cuMemAlloc_v2(std::uint64_t* pointer, std::size_t size) {
  return context->allocate(pointer, size, false);
}

int cuMemAllocManaged(std::uint64_t* pointer, std::size_t size, unsigned /*flags*/) {
  return context->allocate(pointer, size, true);
}

int cuIpcGetMemHandle(void* /*handle*/, std::uint64_t /*pointer*/) { return kOk; }

int cuIpcOpenMemHandle_v2(std::uint64_t* /*pointer*/) {
  std::ofstream(directory() / imports_of("self")) << 4 * kMiB << '\n';
  return kOk;
}

int cuIpcCloseMemHandle(std::uint64_t /*pointer*/) {
  return std::filesystem::remove(directory() / imports_of("self")) ? kOk : kInvalidValue;
}

int cuMemcpyHtoD_v2(std::uint64_t to, const void* from, std::size_t size) {
  return context->access(to, [&](char* device) { std::memcpy(device, from, size); });
}

int cuMemcpyDtoH_v2(void* to, std::uint64_t from, std::size_t size) {
  return context->access(from, [&](const char* device) { std::memcpy(to, device, size); });
}

int cuCheckpointProcessLock(int pid, const int* timeout_ms) {
  return ask(pid, {kLock, *timeout_ms});
}
int cuCheckpointProcessCheckpoint(int pid, void* /*arguments*/) { return ask(pid, {kCheckpoint}); }
int cuCheckpointProcessUnlock(int pid, void* /*arguments*/) { return ask(pid, {kUnlock}); }
int cuCheckpointProcessGetState(int pid, int* state) { return ask(pid, {kGetState}, state); }
int cuCheckpointProcessGetRestoreThreadId(int pid, int* thread) {
  return ask(pid, {kGetThread}, thread);
}

int cuCheckpointProcessRestore(int pid, const RestoreArguments* arguments) {
  Message message{kRestore, static_cast<int>(arguments->pair_count)};
  for (const auto& pair : std::span(arguments->pairs, arguments->pair_count)) {
    message.moves.at(pair[15]) = pair[31];
  }
  return ask(pid, message);
}
}

}  // namespace sim
