#include "tests/core/codec/gpu/emulator.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "core/base/bytes.h"
#include "core/codec/gpu/device.h"

// Saves this stack in *from and continues on `to`. swapcontext would make a system call each time.
extern "C" void switch_stack(void** from, void* to);
asm(R"(
  .pushsection .text
switch_stack:
  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
  ret
  .popsection
)");

namespace ckpt::gpu {
namespace {

constexpr std::size_t kSavedRegisters = 6;
constexpr std::size_t kStackWords = 2048 + 24;  // no power of two, to spread over the cache's sets
constexpr std::size_t kGuardBytes = 1024 * kKiB;

enum class Wait { kShuffle, kBarrier, kDone };

struct Fiber {
  void* stack;
  Wait wait;
  std::uint32_t offered;
  std::uint32_t from_lane;
  std::uint32_t received;
};

struct Machine {
  std::span<const Region> regions;
  std::function<void()> kernel;
  std::vector<Fiber> fibers;
  void* scheduler_stack;
  std::uint32_t block;
  std::uint32_t thread;
} machine;

void require(bool condition, const char* fault) {
  if (condition) return;
  std::fprintf(stderr, "block %u, thread %u: %s\n", machine.block, machine.thread, fault);
  std::abort();
}

void wait_for(Wait wait) {
  Fiber& fiber = machine.fibers[machine.thread];
  fiber.wait = wait;
  switch_stack(&fiber.stack, machine.scheduler_stack);
}

void fiber_main() {
  machine.kernel();
  wait_for(Wait::kDone);
}

/// Runs a warp to its next barrier, or to its end.
Wait run_warp(std::uint32_t warp, bool backwards) {
  const std::uint32_t first = warp * kWarpLanes;
  const std::span lanes = std::span(machine.fibers).subspan(first, kWarpLanes);
  for (;;) {
    for (std::uint32_t i = 0; i < kWarpLanes; ++i) {
      machine.thread = first + (backwards ? kWarpLanes - 1 - i : i);
      switch_stack(&machine.scheduler_stack, machine.fibers[machine.thread].stack);
    }
    for (const Fiber& lane : lanes) require(lane.wait == lanes[0].wait, "the warp has diverged");
    if (lanes[0].wait != Wait::kShuffle) return lanes[0].wait;
    for (Fiber& lane : lanes) lane.received = lanes[lane.from_lane % kWarpLanes].offered;
  }
}

void run_block(std::span<void*> stacks, bool backwards) {
  for (std::size_t i = 0; i < machine.fibers.size(); ++i) {
    void** return_address = &stacks[(i + 1) * kStackWords - 2];
    *return_address = reinterpret_cast<void*>(&fiber_main);
    machine.fibers[i].stack = return_address - kSavedRegisters;
  }
  const auto warps = static_cast<std::uint32_t>(machine.fibers.size() / kWarpLanes);
  for (std::uint32_t done = 0; done < warps;) {
    for (std::uint32_t i = 0; i < warps; ++i) {
      if (run_warp(backwards ? warps - 1 - i : i, backwards) == Wait::kDone) ++done;
    }
    require(done == 0 || done == warps, "only some warps reach a barrier");
  }
}

template <typename T>
T& global(std::uint64_t address, bool writing) {
  require(address % sizeof(T) == 0, "misaligned access");
  const auto allows = [&](const Region& region) {
    return address >= region.address && address + sizeof(T) <= region.address + region.bytes &&
           (region.writable || !writing);
  };
  require(std::ranges::any_of(machine.regions, allows), "access out of bounds");
  return *std::bit_cast<T*>(address);
}

}  // namespace

void emulate(Launch launch, std::span<const Region> regions, std::size_t shared_bytes,
             const std::function<void(void* shared)>& kernel) {
  const std::size_t open_bytes = round_up(shared_bytes, 4 * kKiB);
  const std::size_t arena_bytes = open_bytes + 2 * kGuardBytes;
  void* arena = ::mmap(nullptr, arena_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(arena != MAP_FAILED, "no memory");
  std::byte* open = static_cast<std::byte*>(arena) + kGuardBytes;
  require(::mprotect(open, open_bytes, PROT_READ | PROT_WRITE) == 0, "no memory");
  std::byte* shared = open + open_bytes - shared_bytes;

  machine.regions = regions;
  machine.kernel = [&] { kernel(shared); };
  machine.fibers.resize(launch.threads);
  std::vector<void*> stacks(launch.threads * kStackWords);
  for (std::uint32_t block = 0; block < launch.blocks; ++block) {
    machine.block = launch.blocks - 1 - block;
    std::memset(shared, static_cast<int>(0xa5 + block * 7), shared_bytes);
    run_block(stacks, block % 2 == 1);
  }
  ::munmap(arena, arena_bytes);
}

std::uint32_t thread_index() { return machine.thread; }
std::uint32_t block_index() { return machine.block; }

void sync_block() { wait_for(Wait::kBarrier); }

std::uint32_t shuffle(std::uint32_t value, std::uint32_t lane) {
  Fiber& fiber = machine.fibers[machine.thread];
  fiber.offered = value;
  fiber.from_lane = lane;
  wait_for(Wait::kShuffle);
  return fiber.received;
}

void add_shared(std::uint32_t& word, std::uint32_t amount) { word += amount; }
void or_shared(std::uint32_t& word, std::uint32_t bits) { word |= bits; }

Quad load_quad(std::uint64_t address) { return global<Quad>(address, false); }
std::uint32_t load_word(std::uint64_t address) { return global<std::uint32_t>(address, false); }
void store_quad(std::uint64_t address, Quad value) { global<Quad>(address, true) = value; }
void store_word(std::uint64_t address, std::uint32_t value) {
  global<std::uint32_t>(address, true) = value;
}

}  // namespace ckpt::gpu
