#include "core/tracker/session/preemption.h"

#include <dlfcn.h>
#include <immintrin.h>

#include <cstdarg>
#include <cstdio>
#include <memory>

#include "core/agent/thread.h"
#include "core/base/scope_exit.h"
#include "core/tracker/futex.h"
#include "core/tracker/memory/owned.h"
#include "core/tracker/tracker.h"

namespace ckpt::tracker {
namespace {

using push_buffer::Word;

constexpr Failure kUnknownOrders{kNotSupported, "the driver's orders to the GPU"};

// A push buffer has a part for each channel.
constexpr std::size_t kChannelWords = 4 * kMiB / sizeof(Word);
// The memory is not cached, so it is searched in copies, a window at a time.
constexpr std::size_t kWindowWords = 32 * kKiB / sizeof(Word);
constexpr std::size_t kFirstOrdersWords = 4 * kWindowWords;
// More than the GPU reads ahead.
constexpr std::size_t kPaddingBytes = 16 * kKiB;

// The driver writes the orders within a few requests of setting the mode.
constexpr int kLooksMax = 16;

struct SwitchModes {  // NV2080_CTRL_GR_GET_CTXSW_MODES_PARAMS
  static constexpr std::uint32_t kCommand = 0x20801235;

  kernel_module::Handle channel = 0;
  std::array<std::uint32_t, 3> other{};
  std::uint32_t compute = 0;
  std::uint32_t graphics = 0;
};

std::vector<std::span<Word>> find_push_buffers() {
  std::vector<std::span<Word>> found;
  const std::unique_ptr<FILE, int (*)(FILE*)> maps(std::fopen("/proc/self/maps", "re"),
                                                   std::fclose);
  for (std::array<char, 256> line{};
       maps && std::fgets(line.data(), line.size(), maps.get()) != nullptr;) {
    char* rest = nullptr;
    const std::uint64_t begin = std::strtoull(line.data(), &rest, 16);
    if (*rest != '-') continue;
    const std::uint64_t end = std::strtoull(rest + 1, &rest, 16);
    if (end > kernel_module::kDriversOwnEnd) break;
    if (kernel_module::is_push_buffer(begin, end) && std::string_view(rest).starts_with(" rw-s") &&
        std::string_view(rest).ends_with("/dev/nvidiactl\n")) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): /proc speaks in numbers
      found.emplace_back(reinterpret_cast<Word*>(begin), (end - begin) / sizeof(Word));
    }
  }
  return found;
}

// Keeps a stream's later orders waiting, until this ends. It also gives way after a second unless
// it has been claimed, in case one of the driver's calls waits for that stream.
class Barrier {
 public:
  Barrier() = default;
  Barrier(const Barrier&) = delete;
  Barrier& operator=(const Barrier&) = delete;
  ~Barrier() {
    state_ = kGone;
    wake_all(&state_);
    watchdog_.join();
    if (stream_ == nullptr) return;
    give_way();
    driver().wait_for_stream(stream_).ignore();
  }

  Failure put_in(void* stream) {
    Gpu gpu;
    CKPT_TRY(driver().current_context(&gpu.context));
    CKPT_TRY(word_.open(gpu, sizeof(Word)));
    if (!watchdog_.start<&Barrier::watch>(this, {})) return {kNoHostResources, "a thread"};
    return driver().wait_for_word(stream_ = stream, word_.address(), 1, 0);
  }

  /// True if the orders are still waiting, as they now will until the end.
  bool claim() { return leave_standing(kClaimed); }

 private:
  enum State : std::uint32_t { kStanding, kClaimed, kGone };

  bool leave_standing(State next) {
    State expected = kStanding;
    return state_.compare_exchange_strong(expected, next);
  }

  void watch() {
    constexpr timespec kPatience{1, 0};
    sleep_while(&state_, kStanding, &kPatience);
    if (leave_standing(kGone)) give_way();
  }

  void give_way() const {
    _mm_sfence();
    store(word_.bytes(), Word{1});
    _mm_sfence();
  }

  PinnedMemory word_;
  void* stream_ = nullptr;
  std::atomic<State> state_ = kStanding;
  agent::Thread watchdog_;
};

}  // namespace

std::optional<bool> Preemption::Group::has_its_mode() const {
  SwitchModes modes{.channel = channel};
  if (!kernel_module::control(fd, client, subdevice, modes)) return std::nullopt;
  return modes.compute == mode.compute;
}

void Preemption::note_allocation(int fd, const kernel_module::Allocation& made) {
  for (Group& group : groups_) {
    if (made.kind == kernel_module::Class::kChannelGroup && made.object == group.mode.group) {
      group.client = made.client;
      group.fd = fd;
      group.is_lost = true;
    }
    if (kernel_module::is_channel(made.kind) && made.parent == group.mode.group &&
        made.client == group.client)
      group.channel = made.object;
  }
}

void Preemption::note_mode(int fd, const kernel_module::Control& done) {
  const Mode& mode = *static_cast<const Mode*>(done.parameters);
  auto group = std::ranges::find(groups_, mode.group, [](Group& one) { return one.mode.group; });
  if (group == groups_.end()) group = groups_.emplace(group);
  group->mode = mode;
  group->subdevice = done.object;
  group->client = done.client;
  group->fd = fd;
  group->is_lost = false;
  group->looks_left = kLooksMax;
}

// The orders must be read while the driver is still making the context. The buffer is a ring, and
// loading a big library's kernels overwrites all of it before the job has allocated anything.
void Preemption::look_for_trap_setup(Group& group) {
  --group.looks_left;
  for (const std::span<Word> words : find_push_buffers()) {
    const auto is_taken = [&](const Group& other) {
      return &other != &group && other.buffer.data() == words.data();
    };
    if (std::ranges::any_of(groups_, is_taken)) continue;
    const std::vector<Word> first(words.begin(), words.begin() + kFirstOrdersWords);
    const auto setup = push_buffer::find_trap_setup(first);
    if (!setup) continue;
    group.buffer = words;
    group.setup = *setup;
    group.looks_left = 0;
    return;
  }
}

void Preemption::publish() {
  is_looking_ =
      std::ranges::any_of(groups_, [](const Group& group) { return group.looks_left > 0; });
  status_.preemption = std::ranges::any_of(groups_, &Group::is_lost) ? PreemptionState::kLost
                                                                     : PreemptionState::kSettled;
  status_.unrepairable_contexts = static_cast<std::uint32_t>(
      std::ranges::count_if(groups_, [](const Group& group) { return group.buffer.empty(); }));
}

void Preemption::follow(int fd, unsigned long request, const void* argument) {
  using namespace kernel_module;
  const auto& done = *static_cast<const Control*>(argument);
  const bool is_mode = is_request(request, kControl) && done.command == Mode::kCommand &&
                       done.parameter_bytes == sizeof(Mode) && done.status == 0;
  // NVML makes such requests all the time, and a thread that is saved within one must hold no lock.
  if (is_request(request, kControl) && !is_mode && !is_looking_) return;
  const std::lock_guard lock(mutex_);
  if (is_request(request, kAllocate)) {
    note_allocation(fd, *static_cast<const kernel_module::Allocation*>(argument));
  } else if (is_request(request, kRelease)) {
    // A checkpoint frees the whole client, and so this is the end of a context.
    const auto& freed = *static_cast<const Release*>(argument);
    std::erase_if(groups_, [&](const Group& group) {
      return group.client == freed.client && group.mode.group == freed.object;
    });
  } else if (is_mode) {
    note_mode(fd, done);
  }
  for (Group& group : groups_) {
    if (group.looks_left > 0) look_for_trap_setup(group);
  }
  publish();
}

// A restore starts each channel afresh, so the copy is most likely near the start of one.
bool Preemption::replace(const push_buffer::InlineCopy& copy) {
  const std::lock_guard lock(mutex_);
  std::vector<std::pair<std::span<Word>, push_buffer::TrapSetup>> mapped;
  for (const std::span<Word> words : find_push_buffers()) {
    for (const Group& group : groups_) {
      if (group.buffer.data() == words.data()) mapped.emplace_back(words, group.setup);
    }
  }
  for (std::size_t depth = 0; depth < kChannelWords; depth += kWindowWords) {
    for (const auto& [words, setup] : mapped) {
      for (std::size_t at = depth; at < words.size(); at += kChannelWords) {
        const auto part =
            words.subspan(at, std::min(kWindowWords + copy.size(), words.size() - at));
        const std::vector<Word> window(part.begin(), part.end());
        const auto found = std::search(window.begin(), window.end(), copy.begin(), copy.end());
        if (found == window.end()) continue;
        const push_buffer::InlineCopy orders = push_buffer::padded(setup);
        std::copy(orders.begin(), orders.end(), part.begin() + (found - window.begin()));
        return true;
      }
    }
  }
  return false;
}

// No call of the driver's sends orders of our choosing. So this has it queue a copy, and puts the
// orders in that copy's place before the GPU gets there.
Failure Preemption::set_trap_handler() {
  constexpr unsigned kNonBlocking = 1;
  Address scratch = 0;
  CKPT_TRY(driver().allocate(&scratch, kPaddingBytes));
  const ScopeExit free_scratch([&] { driver().free(scratch).ignore(); });
  void* stream = nullptr;
  CKPT_TRY(driver().create_stream(&stream, kNonBlocking));
  const ScopeExit destroy_stream([&] { driver().destroy_stream(stream).ignore(); });

  push_buffer::Payload mark{};
  mark.fill(static_cast<Word>(now().count()));
  const std::vector<std::byte> padding(kPaddingBytes);
  {
    Barrier barrier;
    CKPT_TRY(barrier.put_in(stream));
    CKPT_TRY(driver().copy_in(scratch, padding.data(), padding.size(), stream));
    CKPT_TRY(driver().copy_in(scratch, mark.data(), sizeof mark, stream));
    if (!barrier.claim() || !replace(push_buffer::inline_copy(scratch, mark)))
      return kUnknownOrders;
  }
  // If the mark has arrived, the GPU had read the copy before it was replaced.
  push_buffer::Payload found{};
  CKPT_TRY(driver().copy_out(found.data(), scratch, sizeof found));
  return found == mark ? Failure{kNotSupported, "the trap handler"} : Failure();
}

Failure Preemption::restore(std::span<void* const> contexts) {
  has_failed_ = true;
  // A copy, since each request to the kernel module comes back to follow().
  std::unique_lock lock(mutex_);
  std::vector<Group> lost = groups_;
  lock.unlock();
  std::erase_if(lost,
                [](const Group& group) { return !group.is_lost || group.has_its_mode() == true; });
  // The mode without the handler would hang the context at its first interruption.
  if (lost.size() > contexts.size()) return {kNotSupported, "a context of an unknown kind"};
  for (void* context : lost.empty() ? contexts.first(0) : contexts) {
    CKPT_TRY(driver().set_context(context));
    // The first try can take too long on a busy GPU.
    if (set_trap_handler()) {
      CKPT_TRY(set_trap_handler());
    }
  }
  for (Group& group : lost) {
    if (!kernel_module::control(group.fd, group.client, group.subdevice, group.mode) ||
        group.has_its_mode() == false) {
      lock.lock();
      for (Group& one : groups_) one.is_lost = true;
      publish();
      return {kNotSupported, "the preemption mode"};
    }
  }
  settle();
  return {};
}

void Preemption::accept_failure() {
  if (has_failed_) settle();
}

void Preemption::settle() {
  const std::lock_guard lock(mutex_);
  has_failed_ = false;
  for (Group& group : groups_) {
    group.is_lost = false;
    group.looks_left = 0;
  }
  publish();
}

}  // namespace ckpt::tracker

extern "C" [[gnu::visibility("default")]] int ioctl(int fd, unsigned long request, ...) noexcept {
  using namespace ckpt;
  static constinit std::atomic<void*> next = nullptr;
  if (next == nullptr) next = tracker::real_dlsym()(RTLD_NEXT, "ioctl");
  std::va_list rest;
  va_start(rest, request);
  void* argument = va_arg(rest, void*);
  va_end(rest);
  const int result = reinterpret_cast<decltype(&ioctl)>(next.load())(fd, request, argument);
  if (result == 0 && (kernel_module::is_request(request, kernel_module::kAllocate) ||
                      kernel_module::is_request(request, kernel_module::kRelease) ||
                      kernel_module::is_request(request, kernel_module::kControl))) {
    tracker::tracker().preemption.follow(fd, request, argument);
  }
  return result;
}
