# The agent runs inside other people's programs, so it may depend on libc alone.
add_library(ckpt_agent_parts STATIC
  copy_kernel.cpp copy_team.cpp import_patch.cpp ram_store.cpp
  ring_client.cpp)
add_library(ckpt_agent MODULE agent.cpp)
target_link_libraries(ckpt_agent PRIVATE ckpt_agent_parts)
foreach(target ckpt_agent_parts ckpt_agent)
  target_compile_options(${target} PRIVATE -fno-exceptions -fno-rtti)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON
                        CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
endforeach()
target_link_options(ckpt_agent PRIVATE -s -static-libgcc
  "LINKER:--as-needed,--hash-style=gnu,-z,now,-z,nodelete,-z,noexecstack")
