# Clang compiles the kernels to PTX, which needs no CUDA toolkit and loads on any GPU from Maxwell on.
find_program(CKPT_CLANG clang++ REQUIRED)
set(kernels "${PROJECT_SOURCE_DIR}/core/codec/gpu/kernels.cu")
set(ptx "${CMAKE_CURRENT_BINARY_DIR}/kernels.ptx")
add_custom_command(OUTPUT "${ptx}" DEPENDS "${kernels}" DEPFILE "${ptx}.d"
  COMMAND "${CKPT_CLANG}" -x cuda --cuda-device-only -nocudainc -nocudalib --cuda-gpu-arch=sm_50
          -Xclang -target-feature -Xclang +ptx60 -std=c++20 -O3 -fno-strict-aliasing
          -Wall -Wno-unknown-cuda-version
          "-I${PROJECT_SOURCE_DIR}" -MD -MF "${ptx}.d" -S "${kernels}" -o "${ptx}")
set_source_files_properties(memory/gpus.cpp PROPERTIES
  COMPILE_DEFINITIONS CKPT_KERNELS_FILE="${ptx}" OBJECT_DEPENDS "${ptx}")

# The tracker runs inside other people's programs, so it may depend on libc alone. ckpt itself uses
# the part that runs the kernels, and the way to the arbiter.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp *.S)
file(GLOB kernel_sources driver.cpp memory/gpus.cpp memory/owned.cpp parking/meeting.cpp)
list(REMOVE_ITEM sources ${kernel_sources})
add_library(ckpt_kernels STATIC ${kernel_sources})
add_library(ckpt_tracker MODULE ${sources})
target_link_libraries(ckpt_tracker PRIVATE ckpt_kernels)
target_compile_definitions(ckpt_tracker PRIVATE CKPT_STUB_COUNT=4096)
set_target_properties(ckpt_kernels ckpt_tracker PROPERTIES POSITION_INDEPENDENT_CODE ON
  CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
foreach(target ckpt_kernels ckpt_tracker)
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-exceptions -fno-rtti>)
endforeach()
set_target_properties(ckpt_tracker PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib/ckpt"
  LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
target_link_options(ckpt_tracker PRIVATE -static-libgcc -static-libstdc++
  "LINKER:--as-needed,--hash-style=gnu,-z,now,-z,nodelete,-z,noexecstack"
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
