// The simulated driver's checkpoint calls. It copies what driver 580 was seen to do: a thread in
// the job carries them out, maps one populated image, and moves the GPU's memory through it with
// memcpy and memmove, in uneven sizes and not quite in order. See sim_gpu.h for its controls.

#include <poll.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <mutex>
#include <set>
#include <span>
#include <thread>
#include <vector>

#include "tests/sim/device.h"
#include "tests/sim/preemption.h"
#include "tests/sim/sim_gpu.h"

namespace sim {
namespace {

constexpr std::uint64_t kMiB = 1U << 20U;

// Like malloc's, it may be held by a thread of the job's when the job is saved.
std::mutex shared_with_job;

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

// Room for the longest of those copies. It has huge pages, since the first touch of small ones
// would take longer than a small job's copies.
class Staging {
 public:
  Staging() { ::madvise(bytes_, kBytes, MADV_HUGEPAGE); }
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging() { ::munmap(bytes_, kBytes); }

  char* data() const { return bytes_; }

 private:
  static constexpr std::size_t kBytes = 6 * kMiB;
  char* const bytes_ = static_cast<char*>(
      ::mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
};

bool is_zero(const char* begin, const char* end) {
  return begin == end || (*begin == 0 && std::memcmp(begin, begin + 1, end - begin - 1) == 0);
}

// Follows each of a call's copies.
void pace(Call call, useconds_t delay, bool is_halfway) {
  if (delay > 0) ::usleep(delay);
  if (is_halfway) wait_while_held(kCallNames.at(call));
}

template <typename Operation>
int with_address(Operation operation, int socket, pid_t pid) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::string name = "sim-cuda-" + std::to_string(pid);
  name.copy(&address.sun_path[1], name.size());
  return operation(socket, reinterpret_cast<sockaddr*>(&address),
                   offsetof(sockaddr_un, sun_path) + 1 + name.size());
}

class Checkpointer {
 public:
  explicit Checkpointer(Device& owner)
      : device_(owner), listener_(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
    if (with_address(::bind, listener_, ::getpid()) != 0 || ::listen(listener_, 16) != 0)
      std::abort();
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

 private:
  int carry_out(Call call, Message& message) {
    int& value = message.value;
    const std::string name = kCallNames.at(call);
    std::ofstream(directory() / "calls", std::ios::app) << name << '\n';
    wait_while_held(name + "-" + std::to_string(::getpid()));
    const auto failure = static_cast<int>(number("fail-" + name));
    if (failure != 0 && ::unlink((directory() / ("fail-" + name)).c_str()) == 0) return failure;
    if (call == kGetState || call == kGetThread) {
      value = call == kGetState ? device_.state : ::gettid();
      return kOk;
    }
    constexpr std::array kNeeds = {Device::kRunning, Device::kLocked, Device::kCheckpointed,
                                   Device::kLocked};
    constexpr std::array kLeaves = {Device::kLocked, Device::kCheckpointed, Device::kLocked,
                                    Device::kRunning};
    if (device_.state != kNeeds.at(call)) return kIllegalState;
    if (call == kLock) return lock_when_idle(value);
    const int status = call == kCheckpoint ? checkpoint()
                       : call == kRestore  ? restore(message)
                                           : kOk;
    if (status != kOk) return status;
    const std::lock_guard lock(device_.mutex);
    device_.state = kLeaves.at(call);
    device_.unlocked.notify_all();
    return kOk;
  }

  int lock_when_idle(int timeout_ms) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(timeout_ms);
    for (; timeout_ms == 0 || std::chrono::steady_clock::now() < deadline; ::usleep(200)) {
      const std::lock_guard lock(device_.mutex);
      if (has("busy") || !device_.run_up_to(device_.last_work)) continue;
      device_.state = Device::kLocked;
      return kOk;
    }
    return kNotReady;
  }

  // The image mirrors the device's memory, and the rest of it is the context's zeros. Calls `use`
  // with each part of that memory which lies in `range`, and its offset there.
  template <typename Use>
  void for_each_part(Range range, Use use) const {
    std::uint64_t start = 0;
    for (const std::span<char> segment : device_.segments()) {
      const std::uint64_t begin = std::max(start, range.offset);
      const std::uint64_t end = std::min(start + segment.size(), range.offset + range.size);
      if (begin < end) use(segment.subspan(begin - start, end - begin), begin - range.offset);
      start += segment.size();
    }
  }

  std::uint64_t image_bytes() const {
    std::uint64_t total = kContextBytes;
    for (const std::span<char> segment : device_.segments()) total += segment.size();
    return total;
  }

  int checkpoint() {
    if (device_.has_managed_variable || !device_.managed.empty()) return kNotSupported;
    has_imports_ = std::ranges::any_of(device_.mapped.all(),
                                       [](const Physical* memory) { return memory->path.empty(); });
    has_host_memory_ = std::ranges::any_of(device_.mapped.all(), [](const Physical* memory) {
      return memory->properties.location != ckpt::tracker::kOnDevice;
    });
    seen_.clear();
    for (const unsigned gpu : device_.places) seen_.push_back(uuid_of(gpu));
    const std::uint64_t size = image_bytes();
    void* image = ::mmap(nullptr, size, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (image == MAP_FAILED) return kOutOfMemory;
    image_ = static_cast<char*>(image);
    if (has("touch-image")) *static_cast<volatile char*>(image_) = 1;

    std::vector<Range> copies = copies_for(size);
    for (std::size_t i = 4; i + 1 < copies.size(); i += 9) std::swap(copies[i], copies[i + 1]);
    const Staging staging;
    std::memset(staging.data(), 'x', 10'000);
    // Overwritten by the copies that follow, across the end of one of them.
    std::memcpy(image_ + 1000, staging.data(), 10'000);
    const auto delay = static_cast<useconds_t>(number("copy-delay-us"));
    for (const Range& copy : copies) {
      std::memset(staging.data(), 0, copy.size);
      for_each_part(copy, [&](std::span<char> part, std::size_t at) {
        std::ranges::copy(part, staging.data() + at);
      });
      (copy.size == 2 * kMiB ? std::memcpy(image_ + copy.offset, staging.data(), copy.size)
                             : std::memmove(image_ + copy.offset, staging.data(), copy.size));
      pace(kCheckpoint, delay, &copy == &copies[copies.size() / 2]);
    }
    device_.close();
    preemption::checkpoint();
    ::rename((directory() / "occupy-after-checkpoint").c_str(), (directory() / "occupied").c_str());
    return kOk;
  }

  // Every GPU that the process could see needs a place of its own.
  bool follow_map(const Message& message) {
    std::vector<unsigned> places;
    places.reserve(seen_.size());
    for (const unsigned uuid : seen_)
      places.push_back((message.value == 0 ? uuid : message.moves.at(uuid)) - uuid_of(0));
    const std::set distinct(places.begin(), places.end());
    if (distinct.size() != seen_.size() || *distinct.rbegin() >= gpu_count()) return false;
    device_.places = places;
    return true;
  }

  int restore(const Message& message) {
    if (has_host_memory_) return kUnknown;
    const bool has_ipc = has(imports_of("self"));
    if (has_imports_ || has_ipc || (!lost_ && !follow_map(message))) return kInvalidValue;
    const std::uint64_t size = image_bytes();
    if (lost_) return kOperatingSystem;
    lost_ = size + kHiddenBytes > free_bytes(device_.places[device_.first_gpu]);
    if (lost_) return kOutOfMemory;
    if (has("exclusive") && !users(device_.places[device_.first_gpu]).empty()) return kUnknown;
    device_.open();
    preemption::restore(device_.control_device);
    const std::lock_guard jobs_lock(shared_with_job);
    std::vector<Range> copies = copies_for(size);
    if (has("restore-backwards")) std::reverse(copies.begin(), copies.end());
    const Staging staging;
    const auto delay = static_cast<useconds_t>(number("copy-delay-us"));
    for (const Range& copy : copies) {
      std::memcpy(staging.data(), image_ + copy.offset, copy.size);
      const char* context = staging.data();
      for_each_part(copy, [&](std::span<char> part, std::size_t /*at*/) {
        std::copy_n(context, part.size(), part.begin());
        context += part.size();
      });
      if (!is_zero(context, staging.data() + copy.size)) std::abort();
      pace(kRestore, delay, &copy == &copies[copies.size() / 2]);
    }
    ::munmap(image_, size);
    return kOk;
  }

  Device& device_;
  std::vector<unsigned> seen_;
  int listener_;
  char* image_ = nullptr;
  bool has_imports_ = false;
  bool has_host_memory_ = false;
  bool lost_ = false;
};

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
  if (!is_initialized && message.code != kGetState) return kNotInitialized;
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

void serve_checkpoints(Device& owner) {
  std::thread(&Checkpointer::serve, Checkpointer(owner)).detach();
}

extern "C" {

void sim_hold_lock(int is_held) {
  is_held != 0 ? shared_with_job.lock() : shared_with_job.unlock();
}

int cuCheckpointProcessLock(int pid, const int* timeout_ms) {
  return ask(pid, {kLock, *timeout_ms});
}
int cuCheckpointProcessCheckpoint(int pid, void* /*arguments*/) { return ask(pid, {kCheckpoint}); }
int cuCheckpointProcessUnlock(int pid, void* /*arguments*/) { return ask(pid, {kUnlock}); }
int cuCheckpointProcessGetState(int pid, int* state) {
  const int status = ask(pid, {kGetState}, state);
  *state = static_cast<int>(number("state", *state));
  return status;
}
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
