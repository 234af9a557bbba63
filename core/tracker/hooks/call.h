#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <string_view>

#include "core/tracker/hooks/gate.h"

namespace ckpt::tracker {

/// A call to any of the driver's functions, as the x86-64 ABI passes it. Each returns an int, and
/// none takes more arguments than these.
struct Call {
  using Word = std::uint64_t;
  struct Stack {
    std::array<Word, 16> words;
  };

  template <typename T>
  T argument(std::size_t index) const {
    T value;
    // NOLINTNEXTLINE(bugprone-sizeof-expression)
    std::memcpy(static_cast<void*>(&value), &registers[index], sizeof value);
    return value;
  }

  /// An argument that is too big for the registers, and takes none of them.
  template <typename T>
  T on_stack() const {
    T value;
    std::memcpy(static_cast<void*>(&value), stack.words.data(), sizeof value);
    return value;
  }

  /// Makes the call that the job meant to make.
  int forward() const {
    using Target = int (*)(Word, Word, Word, Word, Word, Word, double, double, Stack);
    const auto& r = registers;
    return reinterpret_cast<Target>(target)(r[0], r[1], r[2], r[3], r[4], r[5], floats[0],
                                            floats[1], stack);
  }

  void* target;
  std::array<Word, 6> registers;
  std::array<double, 2> floats;
  const Stack& stack;
  bool is_per_thread;  ///< Stream 0 means the calling thread's own.
};

/// What a call that has run out of memory was asking for.
struct Shortage {
  static constexpr int kCurrentGpu = -1;
  static constexpr int kHost = -2;

  int gpu = kCurrentGpu;
  std::uint64_t bytes = 0;  ///< 0 if its arguments do not tell.
};

/// Answers one of the driver's functions in its place, within the gate.
struct Hook {
  std::string_view symbol;      ///< Without _ptsz or _ptds.
  std::string_view plain_name;  ///< As cuGetProcAddress knows it.
  int (*answer)(Call&);         ///< Null to leave that to the driver.
  Gate::Traffic traffic = Gate::Traffic::kOther;
  Shortage (*shortage)(const Call&) = nullptr;
};

}  // namespace ckpt::tracker
