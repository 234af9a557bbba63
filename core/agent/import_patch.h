#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "core/agent/imports.h"

namespace ckpt::agent {

/// Points some of one library's imports at other functions, by rewriting its GOT.
class ImportPatch {
 public:
  struct Hook {
    const char* symbol;
    void* function;
  };

  /// Patches the loaded library whose file name starts with `library`. Returns 0, or an errno:
  /// ENOENT if there is no such library, or it imports none of the symbols. Idempotent.
  int apply(const char* library, std::span<const Hook> hooks);
  void undo();

 private:
  struct Slot {
    Import import;
    void* original = nullptr;
    void* hook = nullptr;
  };
  struct Search;

  std::array<Slot, 16> slots_{};
  std::size_t count_ = 0;
};

}  // namespace ckpt::agent
