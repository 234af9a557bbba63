# The simulated driver, in a directory of its own for LD_LIBRARY_PATH.
add_library(cuda SHARED sim/api.cpp sim/checkpoint.cpp sim/device.cpp sim/kernel_twins.cpp
  sim/managed_api.cpp sim/preemption.cpp sim/sharing_api.cpp sim/virtual_memory.cpp
  ../core/codec/cascade/cascade.cpp ../core/codec/cascade/levels.cpp ../core/codec/planes.cpp)
target_link_libraries(cuda PRIVATE PkgConfig::hwy PkgConfig::xxhash)
add_library(nvidia-ml SHARED sim/nvml.cpp)
set_target_properties(cuda nvidia-ml PROPERTIES
  SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/sim")
set_source_files_properties(sim/checkpoint.cpp PROPERTIES
  COMPILE_OPTIONS "-fno-builtin;-U_FORTIFY_SOURCE")
target_link_options(cuda PRIVATE "LINKER:-z,now,-z,relro,-Bsymbolic")

# Linked to the driver, and finds the real one unless LD_LIBRARY_PATH says otherwise.
add_executable(busy_job jobs/busy_job.cpp)
target_link_libraries(busy_job PRIVATE cuda)
set_target_properties(busy_job PROPERTIES SKIP_BUILD_RPATH ON)

# Gets past the tracker's symbols: see test_gate.py.
add_library(stray_calls MODULE jobs/stray_calls.cpp)
target_link_libraries(stray_calls PRIVATE cuda)
set_target_properties(stray_calls PROPERTIES SKIP_BUILD_RPATH ON
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")

add_executable(register_job jobs/register_job.cpp)

add_library(kernel_module MODULE sim/kernel_module.cpp)
set_target_properties(kernel_module PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/sim")

add_library(faults MODULE support/faults.cpp)
set_target_properties(faults PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
target_compile_options(faults PRIVATE -U_FORTIFY_SOURCE)

# Divides the tests of `program` among `count` processes, which ctest can run side by side.
function(add_sharded_test name program count)
  foreach(number RANGE 1 ${count})
    math(EXPR index "${number} - 1")
    add_test(NAME ${name}_${number} COMMAND ${program})
    set_tests_properties(${name}_${number} PROPERTIES
      ENVIRONMENT "GTEST_TOTAL_SHARDS=${count};GTEST_SHARD_INDEX=${index}")
  endforeach()
endfunction()

find_package(GTest REQUIRED)
find_library(rapidcheck_library rapidcheck REQUIRED)
file(GLOB_RECURSE unit_sources CONFIGURE_DEPENDS core/*_test.cpp io/*_test.cpp transport/*_test.cpp)
list(FILTER unit_sources EXCLUDE REGEX "/tests/core/(engine|job|codec/gpu)/")
add_executable(unit_tests ${unit_sources})
target_link_libraries(unit_tests PRIVATE ckpt_agent_parts ckpt_arbiter ckpt_io ckpt_job ckpt_transport
  GTest::gmock GTest::gtest_main PkgConfig::zstd ${rapidcheck_library})
target_compile_definitions(unit_tests PRIVATE
  CKPT_GOLDEN_SNAPSHOT="${CMAKE_CURRENT_SOURCE_DIR}/golden/format-1"
  CKPT_MINIO="${PROJECT_SOURCE_DIR}/.deps/s3/bin/minio")
target_compile_options(unit_tests PRIVATE -Og)  # these are the slowest files to compile
set_target_properties(unit_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 8)
add_sharded_test(unit unit_tests 2)

# These fork, switch stacks or load libraries into other processes, so they are programs of their own and are not
# built with the sanitizers.
if(NOT CKPT_SANITIZE)
  add_executable(job_tests core/job/verbs_test.cpp)
  target_link_libraries(job_tests PRIVATE ckpt_job ckpt_io GTest::gtest)
  target_compile_options(job_tests PRIVATE -O0)
  add_sharded_test(job job_tests 4)

  add_executable(engine_tests core/engine/engine_test.cpp core/engine/hold_plan_test.cpp
    core/engine/settling_test.cpp)
  target_link_libraries(engine_tests PRIVATE ckpt_engine GTest::gtest)
  target_compile_options(engine_tests PRIVATE -O0)
  set_target_properties(engine_tests PROPERTIES UNITY_BUILD ON)
  target_compile_definitions(engine_tests PRIVATE CKPT_SAMPLE_JOB="$<TARGET_FILE:sample_job>"
    CKPT_TRACKER="$<TARGET_FILE:ckpt_tracker>")
  add_test(NAME engine COMMAND engine_tests)
  set_tests_properties(engine PROPERTIES ENVIRONMENT "LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/sim")

  add_executable(kernel_tests core/codec/gpu/kernels_test.cpp core/codec/gpu/emulator.cpp)
  target_link_libraries(kernel_tests PRIVATE ckpt_codec GTest::gtest_main)
  target_compile_options(kernel_tests PRIVATE -fno-strict-aliasing)
  add_test(NAME kernels COMMAND kernel_tests)
endif()

# Compiled in every build, so that it cannot rot; tools/fuzz.sh links and runs it.
add_library(fuzz_targets OBJECT fuzz/fuzz.cpp)
target_link_libraries(fuzz_targets PUBLIC ckpt_oci)
if(CKPT_SANITIZE MATCHES fuzzer)
  add_executable(fuzz)
  target_link_libraries(fuzz PRIVATE fuzz_targets -fsanitize=fuzzer)
endif()
