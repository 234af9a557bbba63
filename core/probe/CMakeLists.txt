# The probe runs inside CRIU, which may bring its own libc and has no sanitizer's runtime.
add_library(ckpt_probe MODULE probe.cpp)
target_compile_options(ckpt_probe PRIVATE -fno-exceptions -fno-rtti -fno-sanitize=all)
set_target_properties(ckpt_probe PROPERTIES CXX_VISIBILITY_PRESET hidden
                      VISIBILITY_INLINES_HIDDEN ON)
target_link_options(ckpt_probe PRIVATE -s -static-libgcc -fno-sanitize=all
  "LINKER:--as-needed,-z,now,-z,noexecstack")
