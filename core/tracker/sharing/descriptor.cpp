#include "core/tracker/sharing/descriptor.h"

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>

namespace ckpt::tracker {
namespace {

constexpr int kDescriptorLimit = 1 << 20;  // fs.nr_open

// A bit for each that is open. There is no lock, which fork could find held.
constinit std::array<std::atomic<std::uint64_t>, kDescriptorLimit / 64> open_bits{};
constinit std::atomic<int> words_in_use = 0;

std::uint64_t bit_of(int fd) { return std::uint64_t{1} << (fd % 64); }

}  // namespace

Descriptor::Descriptor(int fd) : fd_(fd) {
  if (fd < 0 || fd >= kDescriptorLimit) return;
  for (int words = words_in_use; words <= fd / 64;)
    words_in_use.compare_exchange_weak(words, fd / 64 + 1);
  open_bits[fd / 64] |= bit_of(fd);
}

void Descriptor::close() {
  if (fd_ < 0) return;
  if (fd_ < kDescriptorLimit) open_bits[fd_ / 64] &= ~bit_of(fd_);
  ::close(std::exchange(fd_, -1));
}

void Descriptor::close_all() {
  for (int word = 0; word < words_in_use; ++word) {
    for (std::uint64_t bits = open_bits[word].exchange(0); bits != 0; bits &= bits - 1)
      ::close(word * 64 + std::countr_zero(bits));
  }
}

}  // namespace ckpt::tracker
