#include "core/engine/stream/agent_link.h"

// The agent's shared object, as the build made it, is part of this program.
asm(".pushsection .rodata\n"
    "ckpt_agent_begin:\n"
    ".incbin \"" CKPT_AGENT_FILE
    "\"\n"
    "ckpt_agent_end:\n"
    ".popsection\n");
extern "C" [[gnu::visibility("hidden")]] const std::byte ckpt_agent_begin[];
extern "C" [[gnu::visibility("hidden")]] const std::byte ckpt_agent_end[];

namespace ckpt {

Bytes agent_library() { return {ckpt_agent_begin, ckpt_agent_end}; }

}  // namespace ckpt
