// Two threads wait with values in the CPU's widest registers: AVX's, and AMX's tiles if it has
// them. With the argument "released", the tiles are instead filled after each wait, as a library
// does between two products. It answers SIGUSR1 as the sample job does.

#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <numeric>
#include <string_view>
#include <thread>

namespace {

using Tile = std::array<std::uint32_t, 256>;

void fill_tile(const Tile& values) {
  // Palette 1, and one tile of 16 rows of 64 bytes.
  const std::array<std::uint64_t, 8> shape = {1, 0, 64, 0, 0, 0, 16};
  asm volatile("ldtilecfg (%0); tileloadd (%1,%2,1), %%tmm0"
               :
               : "r"(shape.data()), "r"(values.data()), "r"(64L)
               : "memory");
}

Tile release_tile() {
  Tile values{};
  asm volatile("tilestored %%tmm0, (%0,%1,1); tilerelease"
               :
               : "r"(values.data()), "r"(64L)
               : "memory");
  return values;
}

// Whether the registers are as before, after the thread has got `signal`.
bool wait_for(int signal, bool has_tiles, bool holds_tiles) {
  Tile before{};
  std::iota(before.begin(), before.end(), ::gettid());
  Tile after = before;
  after[7] = 0;
  const std::uint64_t wanted = std::uint64_t{1} << (signal - 1);
  if (has_tiles && holds_tiles) fill_tile(before);
  asm volatile(
      "vmovdqu (%0), %%ymm7\n"
      "1: mov $128, %%eax; mov %2, %%rdi; xor %%esi, %%esi; xor %%edx, %%edx; mov $8, %%r10d\n"
      "syscall; test %%rax, %%rax; js 1b\n"  // rt_sigtimedwait
      "vmovdqu %%ymm7, (%1)"
      :
      : "r"(before.data()), "r"(after.data()), "r"(&wanted)
      : "rax", "rdi", "rsi", "rdx", "rcx", "r10", "r11", "xmm7", "memory", "cc");
  if (has_tiles && !holds_tiles) fill_tile(before);
  return after == before && (!has_tiles || release_tile() == before);
}

}  // namespace

int main(int argc, char** argv) {
  constexpr int kPermitFeature = 0x1023;
  constexpr int kTileData = 18;
  const bool has_tiles = ::syscall(SYS_arch_prctl, kPermitFeature, kTileData) == 0;
  const bool holds_tiles = argc < 2 || std::string_view(argv[1]) != "released";
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGUSR1, SIGUSR2}) sigaddset(&signals, signal);
  ::sigprocmask(SIG_BLOCK, &signals, nullptr);
  std::printf("%d ready %s\n", ::getpid(), has_tiles ? "with AMX" : "with AVX");
  for (;;) {
    std::fflush(stdout);
    bool is_other_whole = false;
    std::thread other([&] { is_other_whole = wait_for(SIGUSR2, has_tiles, holds_tiles); });
    const bool is_whole = wait_for(SIGUSR1, has_tiles, holds_tiles);
    ::kill(::getpid(), SIGUSR2);
    other.join();
    std::printf("%d check %s\n", ::getpid(), is_whole && is_other_whole ? "passed" : "FAILED");
  }
}
