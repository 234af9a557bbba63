#include "core/tracker/hooks/entry_points.h"

#include <dlfcn.h>

#include "core/tracker/hooks/hooks.h"
#include "core/tracker/hooks/rebinding.h"
#include "core/tracker/parking/settings.h"
#include "core/tracker/tracker.h"

// stubs.S has these. Stub i calls ckpt_enter with i, and the first ones are exported.
extern "C" [[gnu::visibility("hidden")]] char ckpt_stubs[];
extern "C" [[gnu::visibility("hidden")]] const char* const ckpt_exported_names[];
extern "C" [[gnu::visibility("hidden")]] const std::uint32_t ckpt_exported_count;
extern "C" [[gnu::visibility("hidden")]] void* ckpt_dlsym(void* handle, const char* name);

namespace ckpt::tracker {
namespace {

constexpr std::size_t kStubs = CKPT_STUB_COUNT;
constexpr std::size_t kStubBytes = 16;
constexpr int kNotInitialized = 3;

// No lock guards these, since dlsym is called from within allocators and after fork.
struct alignas(32) Entry {
  void set(void* function, const char* name, const Hook* its_hook, bool per_thread) {
    hook = its_hook;
    is_per_thread = per_thread;
    is_answered_here = its_hook != nullptr && its_hook->answer != nullptr;
    traffic = traffic_of(name, its_hook);
    target = function;
  }

  std::atomic<void*> target;  // set last
  std::atomic<const Hook*> hook;
  std::atomic<bool> is_per_thread;
  // A copy of the hook's, so that a launch need not read the hook from memory.
  std::atomic<bool> is_answered_here;
  std::atomic<Gate::Traffic> traffic;
};
constinit std::array<Entry, kStubs> entries{};
constinit std::atomic<std::size_t> found_count = 0;

bool is_stub(const void* address) {
  return address >= ckpt_stubs && address < ckpt_stubs + kStubs * kStubBytes;
}

void* stub_for(void* function, const char* name, const Hook* hook, bool is_per_thread) {
  if (function == nullptr || is_stub(function)) return function;
  const std::size_t end = std::min(kStubs, ckpt_exported_count + found_count);
  for (std::size_t i = ckpt_exported_count; i < end; ++i) {
    if (entries[i].target == function && entries[i].hook == hook)
      return ckpt_stubs + i * kStubBytes;
  }
  const std::size_t i = ckpt_exported_count + found_count++;
  if (i >= kStubs) {
    tracker().status.has_ungated = 1;
    return function;
  }
  entries[i].set(function, name, hook, is_per_thread);
  return ckpt_stubs + i * kStubBytes;
}

// What the job would have been linked to without us: a later preload, or the driver.
void* next_definition(const char* name) {
  void* function = real_dlsym()(RTLD_NEXT, name);
  if (function != nullptr) return function;
  function = driver_symbol(name);
  // The last lookup leaves dlerror() as the job would expect it.
  return function != nullptr ? function : real_dlsym()(RTLD_NEXT, name);
}

void* find_driver_function(void* handle, const char* name) {
  void* function = real_dlsym()(handle, name);
  if (is_stub(function)) return next_definition(name) != nullptr ? function : nullptr;
  if (function == nullptr || !is_in_driver(function)) return function;
  return stub_for_symbol(function, name);
}

// Other preloads ask for glibc's dlsym, and would find the driver's own functions with it.
bool is_way_round(const char* name, const void* caller) {
  return std::strcmp(name, "dlsym") == 0 && !is_in_driver(caller);
}

void* give_own_dlsym(void* /*handle*/, const char* /*name*/) {
  return reinterpret_cast<void*>(ckpt_dlsym);
}

[[gnu::noinline]] bool resolve_export(std::uint32_t index) {
  const char* name = ckpt_exported_names[index];
  entries[index].set(next_definition(name), name, hook_for_symbol(name),
                     is_per_thread_symbol(name));
  return entries[index].target != nullptr;
}

Shortage shortage_of(const Entry& entry, const Call& call) {
  const Hook* hook = entry.hook;
  return hook != nullptr && hook->shortage != nullptr ? hook->shortage(call) : Shortage();
}

bool exceeds_allowance(Shortage shortage) {
  if (shortage.bytes == 0) return false;
  const Gate::Passage passage(tracker().gate, Gate::Traffic::kQuiet);
  if (shortage.gpu == Shortage::kCurrentGpu && driver().current_gpu(&shortage.gpu)) return false;
  return static_cast<std::size_t>(shortage.gpu) < kGpusMax &&
         shortage.bytes > tracker().free_memory.allowance_on(shortage.gpu);
}

[[gnu::noinline]] int answer(const Entry& entry, Call call) {
  driver();  // while no lock of ours is held
  if (share_settings().shares() && exceeds_allowance(shortage_of(entry, call))) return kOutOfMemory;
  const Gate::Passage passage(tracker().gate, entry.traffic);
  return entry.hook.load()->answer(call);
}

[[gnu::always_inline]] inline int pass(const Entry& entry, const Call& call) {
  if (entry.is_answered_here) [[unlikely]]
    return answer(entry, call);
  const Gate::Passage passage(tracker().gate, entry.traffic);
  return call.forward();
}

// It waits outside the gate, so that the job can be parked meanwhile. Otherwise two jobs could each
// wait for the other's memory.
[[gnu::noinline]] int retry_with_room(const Entry& entry, const Call& call) {
  const Shortage shortage = shortage_of(entry, call);
  if (!share_settings().shares() || Gate::is_this_thread_within() ||
      shortage.gpu == Shortage::kHost || exceeds_allowance(shortage)) {
    return kOutOfMemory;
  }
  RoomRequest room(tracker().tenant, shortage);
  for (bool is_last = false;; is_last = !room.ask()) {
    const int code = pass(entry, call);
    if (code != kOutOfMemory || is_last) return code;
  }
}

}  // namespace

// The exceptions touch no GPU. A job may need the first kind to checkpoint itself, and the runtime
// asks the last three several times for each launch.
bool needs_gate(const char* name) {
  if (name[0] != 'c' || name[1] != 'u' || name[2] < 'A' || name[2] > 'Z') return false;
  const std::string_view whole = name;
  return !whole.starts_with("cuCheckpointProcess") && !whole.starts_with("cuGetError") &&
         whole != "cuCtxGetCurrent" && whole != "cuCtxGetDevice" &&
         whole != "cuDevicePrimaryCtxGetState";
}

bool is_in_driver(const void* address) {
  Dl_info info{};
  return ::dladdr(address, &info) != 0 && info.dli_fname != nullptr &&
         std::strstr(info.dli_fname, "libcuda.so") != nullptr;
}

void* stub_for_proc_address(void* function, const char* name, bool is_per_thread) {
  if (!needs_gate(name)) return function;
  return stub_for(function, name, hook_for_plain_name(name), is_per_thread);
}

void* stub_for_symbol(void* function, const char* name) {
  return stub_for(function, name, hook_for_symbol(name), is_per_thread_symbol(name));
}

// These three name the function that is to answer a call of the job's: see stubs.S.

extern "C" Dlsym ckpt_choose_dlsym(void* handle, const char* name, void* /*unused*/,
                                   const void* caller) {
  rebind_deep_imports();
  if (is_way_round(name, caller)) return give_own_dlsym;
  return needs_gate(name) && handle != RTLD_NEXT ? find_driver_function : real_dlsym();
}

// The driver's symbols have no versions, so dlvsym itself finds none of them.
extern "C" void* ckpt_choose_dlvsym(void* /*handle*/, const char* name, const char* /*version*/,
                                    const void* caller) {
  static constinit std::atomic<void*> real = nullptr;
  if (real == nullptr) real = libc_symbol("dlvsym");
  return is_way_round(name, caller) ? reinterpret_cast<void*>(give_own_dlsym) : real.load();
}

extern "C" void* ckpt_choose_dlopen(const char* /*path*/, int flags) {
  static constinit std::atomic<void*> next = nullptr;
  if (next == nullptr) next = real_dlsym()(RTLD_NEXT, "dlopen");
  if ((flags & RTLD_DEEPBIND) != 0) expect_deep_binding();
  return next;
}

/// The stub's number comes as a third floating-point argument, which no function has. Between two
/// launches a framework evicts all of this from the caches, so the usual path calls only the
/// driver.
extern "C" int ckpt_enter(Call::Word a, Call::Word b, Call::Word c, Call::Word d, Call::Word e,
                          Call::Word f, double x, double y, float number, Call::Stack stack) {
  const auto index = std::bit_cast<std::uint32_t>(number);
  Entry& entry = entries[index];
  if (entry.target == nullptr && !resolve_export(index)) [[unlikely]]
    return kNotInitialized;
  const Call call{entry.target, {a, b, c, d, e, f}, {x, y}, stack, entry.is_per_thread};
  const int code = pass(entry, call);
  if (code == kOutOfMemory) [[unlikely]]
    return retry_with_room(entry, call);
  return code;
}

}  // namespace ckpt::tracker
