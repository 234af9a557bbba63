# The simulated driver, in a directory of its own for LD_LIBRARY_PATH.
add_library(cuda SHARED sim/cuda.cpp)
add_library(nvidia-ml SHARED sim/nvml.cpp)
set_target_properties(cuda nvidia-ml PROPERTIES
  SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/sim")
target_compile_options(cuda PRIVATE -fno-builtin -U_FORTIFY_SOURCE)
target_link_options(cuda PRIVATE "LINKER:-z,now,-z,relro")

add_library(faults MODULE support/faults.cpp)
set_target_properties(faults PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
target_compile_options(faults PRIVATE -U_FORTIFY_SOURCE)
