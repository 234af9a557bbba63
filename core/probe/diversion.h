#pragma once

#include <cstring>

#include "core/agent/imports.h"

namespace ckpt::probe {

/// Has CRIU call `function` in place of libc's `symbol`. False if this CRIU cannot be made to.
inline bool divert(const char* symbol, void* function) {
  struct Diversion {
    const char* symbol;
    void* function;
    bool is_made = false;
  } diversion{symbol, function};
  const auto patch_program = [](dl_phdr_info* program, std::size_t /*size*/, void* data) {
    auto& wanted = *static_cast<Diversion*>(data);
    agent::for_each_import(*program, [&](const agent::Import& import) {
      if (std::strcmp(import.symbol, wanted.symbol) == 0)
        wanted.is_made = import.point_at(wanted.function);
    });
    return 1;  // the program comes first
  };
  ::dl_iterate_phdr(patch_program, &diversion);
  return diversion.is_made;
}

}  // namespace ckpt::probe
