#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <span>

// The driver gives the GPU its orders in a push buffer: words that name a method of the compute
// class, each followed by its arguments. The numbers are those of NVIDIA's open class headers.
namespace ckpt::tracker::push_buffer {

using Word = std::uint32_t;

constexpr Word header(Word method, Word arguments, bool increments = true) {
  constexpr Word kComputeSubchannel = 1;
  return (increments ? 1U : 3U) << 29U | arguments << 16U | kComputeSubchannel << 13U | method / 4;
}

/// What tells a context where its trap handler is, and turns it on.
using TrapSetup = std::array<Word, 9>;

/// Finds that among the first orders of a new context.
inline std::optional<TrapSetup> find_trap_setup(std::span<const Word> words) {
  constexpr Word kSetHandler = header(0x25f8, 2);
  constexpr Word kSetValueAndMask = header(0x3400, 3);
  constexpr Word kWriteRegister = header(0x510, 1);
  constexpr std::size_t kSemaphoreWords = 5;
  constexpr std::size_t kRest = 3 + kSemaphoreWords;
  for (; words.size() >= kRest + 6; words = words.subspan(1)) {
    if (words[0] != kSetHandler || words[kRest] != kSetValueAndMask ||
        words[kRest + 4] != kWriteRegister) {
      continue;
    }
    TrapSetup setup{};
    std::copy_n(&words[kRest], 6, std::copy_n(words.begin(), 3, setup.begin()));
    return setup;
  }
  return std::nullopt;
}

using Payload = std::array<Word, 16>;
/// A small copy to the GPU, which carries its bytes among the orders.
using InlineCopy = std::array<Word, 9 + std::tuple_size_v<Payload>>;

inline InlineCopy inline_copy(std::uint64_t to, const Payload& payload) {
  InlineCopy copy = {header(0x188, 2),
                     static_cast<Word>(to >> 32U),
                     static_cast<Word>(to),
                     header(0x180, 2),
                     sizeof payload,
                     1,
                     header(0x1b0, 1),
                     0x41,
                     header(0x1b4, payload.size(), false)};
  std::copy(payload.begin(), payload.end(), copy.end() - payload.size());
  return copy;
}

/// As long as a copy, whose place it can take. A word of 0 does nothing.
inline InlineCopy padded(const TrapSetup& setup) {
  InlineCopy orders{};
  std::copy(setup.begin(), setup.end(), orders.begin());
  return orders;
}

}  // namespace ckpt::tracker::push_buffer
