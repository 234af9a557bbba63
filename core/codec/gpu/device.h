#pragma once

#include <cstdint>

// All that the kernels ask of a GPU. Compiled for one, this is PTX that needs no CUDA toolkit;
// compiled for a CPU, it is left to an emulator, so that tests run the kernels' own source.
#ifdef __CUDA__
#define CKPT_DEVICE __attribute__((device, always_inline)) inline
#define CKPT_UNROLL _Pragma("unroll")
#define CKPT_NO_UNROLL _Pragma("nounroll")
#else
#define CKPT_DEVICE inline
#define CKPT_UNROLL
#define CKPT_NO_UNROLL
#endif

namespace ckpt::gpu {

inline constexpr std::uint32_t kWarpLanes = 32;

/// The widest access that a thread can make.
struct alignas(16) Quad {
  std::uint32_t x, y, z, w;
};

#ifndef __CUDA__

std::uint32_t thread_index();
std::uint32_t block_index();

/// Waits for every thread of the block, and makes their writes to shared memory visible.
void sync_block();
/// The `value` of another lane, modulo kWarpLanes. Every lane of the warp must call it.
std::uint32_t shuffle(std::uint32_t value, std::uint32_t lane);
void add_shared(std::uint32_t& word, std::uint32_t amount);
void or_shared(std::uint32_t& word, std::uint32_t bits);

/// Global memory, at addresses aligned to the access. A load is made once and never repeated, so a
/// value that was checked cannot change.
Quad load_quad(std::uint64_t address);
std::uint32_t load_word(std::uint64_t address);
void store_quad(std::uint64_t address, Quad value);
void store_word(std::uint64_t address, std::uint32_t value);

#else

CKPT_DEVICE std::uint32_t thread_index() { return __nvvm_read_ptx_sreg_tid_x(); }
CKPT_DEVICE std::uint32_t block_index() { return __nvvm_read_ptx_sreg_ctaid_x(); }

CKPT_DEVICE void sync_block() { __syncthreads(); }
CKPT_DEVICE std::uint32_t shuffle(std::uint32_t value, std::uint32_t lane) {
  return __nvvm_shfl_sync_idx_i32(~0U, value, lane, kWarpLanes - 1);
}
CKPT_DEVICE void add_shared(std::uint32_t& word, std::uint32_t amount) {
  __nvvm_atom_add_gen_i(reinterpret_cast<int*>(&word), amount);
}
CKPT_DEVICE void or_shared(std::uint32_t& word, std::uint32_t bits) {
  __nvvm_atom_or_gen_i(reinterpret_cast<int*>(&word), bits);
}

CKPT_DEVICE Quad load_quad(std::uint64_t address) {
  Quad value;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address));
  return value;
}
CKPT_DEVICE std::uint32_t load_word(std::uint64_t address) {
  std::uint32_t value;
  asm volatile("ld.global.u32 %0, [%1];" : "=r"(value) : "l"(address));
  return value;
}
CKPT_DEVICE void store_quad(std::uint64_t address, Quad value) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(address), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}
CKPT_DEVICE void store_word(std::uint64_t address, std::uint32_t value) {
  asm volatile("st.global.u32 [%0], %1;" : : "l"(address), "r"(value));
}

#endif

CKPT_DEVICE std::uint32_t count_ones(std::uint32_t bits) {
  return static_cast<std::uint32_t>(__builtin_popcount(bits));
}

CKPT_DEVICE std::uint64_t join(std::uint32_t low, std::uint32_t high) {
  return std::uint64_t{high} << 32U | low;
}

CKPT_DEVICE std::uint64_t shuffle_wide(std::uint64_t value, std::uint32_t lane) {
  const std::uint32_t low = shuffle(static_cast<std::uint32_t>(value), lane);
  return join(low, shuffle(static_cast<std::uint32_t>(value >> 32U), lane));
}

}  // namespace ckpt::gpu
