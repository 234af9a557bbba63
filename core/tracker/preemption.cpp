#include "core/tracker/preemption.h"

#include <dlfcn.h>
#include <immintrin.h>

#include <cstdarg>
#include <cstdio>
#include <memory>

#include "core/agent/thread.h"
#include "core/base/scope_exit.h"
#include "core/tracker/futex.h"
#include "core/tracker/owned.h"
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
        std::string_view(rest).ends_with(" /dev/nvidiactl\n")) {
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

void Preemption::follow(int fd, unsigned long request, const void* argument) {
  using namespace kernel_module;
  if (is_request(request, kAllocate)) {
    const auto& made = *static_cast<const kernel_module::Allocation*>(argument);
    if (made.kind != Class::kChannelGroup) return;
    const std::lock_guard lock(mutex_);
    for (Group& group : groups_) {
      if (group.mode.group == made.object)
        group = {group.mode, group.subdevice, made.client, fd, true};
    }
  } else if (is_request(request, kControl)) {
    const auto& done = *static_cast<const Control*>(argument);
    if (done.command != Mode::kCommand || done.parameter_bytes != sizeof(Mode)) return;
    const Group group{*static_cast<const Mode*>(done.parameters), done.object, done.client, fd};
    const std::lock_guard lock(mutex_);
    std::erase_if(groups_, [&](const Group& old) { return old.mode.group == group.mode.group; });
    groups_.push_back(group);
  }
}

void Preemption::note_new_contexts() {
  const std::lock_guard lock(mutex_);
  if (groups_.empty()) return;
  for (const std::span<Word> words : find_push_buffers()) {
    const std::vector<Word> first(words.begin(), words.begin() + kFirstOrdersWords);
    const auto setup = push_buffer::find_trap_setup(first);
    if (!setup) continue;
    std::erase_if(buffers_, [&](const Buffer& old) { return old.words.data() == words.data(); });
    buffers_.push_back({words, *setup});
  }
}

bool Preemption::is_lost() {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(groups_, &Group::is_lost);
}

// A restore starts each channel afresh, so the copy is most likely near the start of one.
bool Preemption::replace(const push_buffer::InlineCopy& copy) {
  const std::lock_guard lock(mutex_);
  std::vector<Buffer> mapped;
  for (const std::span<Word> words : find_push_buffers()) {
    for (const Buffer& buffer : buffers_) {
      if (buffer.words.data() == words.data()) mapped.push_back({words, buffer.setup});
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
  Barrier barrier;
  CKPT_TRY(barrier.put_in(stream));
  CKPT_TRY(driver().copy_in(scratch, padding.data(), padding.size(), stream));
  CKPT_TRY(driver().copy_in(scratch, mark.data(), sizeof mark, stream));
  return barrier.claim() && replace(push_buffer::inline_copy(scratch, mark)) ? Failure()
                                                                             : kUnknownOrders;
}

Failure Preemption::finish() {
  std::unique_lock lock(mutex_);
  std::vector<Group> groups = groups_;
  lock.unlock();
  // Each request comes back to follow().
  for (Group& group : groups) {
    if (group.is_lost &&
        !kernel_module::control(group.fd, group.client, group.subdevice, group.mode))
      return {kNotSupported, "the preemption mode"};
  }
  return {};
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
                      kernel_module::is_request(request, kernel_module::kControl))) {
    tracker::tracker().preemption.follow(fd, request, argument);
  }
  return result;
}
