# The reaper is part of every snapshot of its job, so it needs no file of any host: not even libc.
add_executable(ckpt_reaper reaper.cpp)
target_compile_options(ckpt_reaper PRIVATE -O2 -ffreestanding -fno-exceptions -fno-rtti -fno-pie
  -fno-stack-protector -fno-sanitize=all)
target_link_options(ckpt_reaper PRIVATE -s -static -no-pie -nostdlib -fno-sanitize=all
  "LINKER:-z,noexecstack")
# Under the name that ckpt_embed() looks for.
set_target_properties(ckpt_reaper PROPERTIES OUTPUT_NAME libckpt_reaper.so
  RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
