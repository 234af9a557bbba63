cmake_minimum_required(VERSION 3.25)
project(ckpt VERSION 0.2.0 LANGUAGES C CXX ASM)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  message(FATAL_ERROR "ckpt runs on x86-64 Linux only")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

option(BUILD_TESTING "Build the tests and the benchmarks" ON)
option(CKPT_WERROR "Treat compiler warnings as errors" OFF)
set(CKPT_SANITIZE "" CACHE STRING "Build with -fsanitize=<this>")
set(CKPT_BUNDLED_CRIU "${PROJECT_SOURCE_DIR}/.deps/criu" CACHE PATH
    "A CRIU from tools/setup/fetch-criu.sh, installed with ckpt if it exists")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

include_directories("${PROJECT_SOURCE_DIR}")
add_compile_definitions(CKPT_VERSION="${PROJECT_VERSION}")
add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers
                    $<$<BOOL:${CKPT_WERROR}>:-Werror>)
if(CKPT_SANITIZE)
  add_compile_options(-fsanitize=${CKPT_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${CKPT_SANITIZE})
endif()

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(CLI11 REQUIRED)
find_path(protozero_headers protozero/pbf_reader.hpp REQUIRED)
find_path(asio_headers asio/io_context.hpp REQUIRED)
find_package(OpenSSL 3 REQUIRED)
find_package(pugixml REQUIRED)
find_path(curl_headers curl/curl.h REQUIRED)  # the library is loaded when it is needed
find_package(PkgConfig REQUIRED)
pkg_check_modules(uring REQUIRED IMPORTED_TARGET liburing)
pkg_check_modules(mnl REQUIRED IMPORTED_TARGET libmnl)
pkg_check_modules(zstd REQUIRED IMPORTED_TARGET libzstd>=1.5.1)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash>=0.8)
pkg_check_modules(hwy REQUIRED IMPORTED_TARGET libhwy>=1.0.1)

# Makes the current folder, with its subfolders, the library ckpt_NAME. Arguments are as for
# target_link_libraries. Each library is also linked alone, so that using a folder that it does not
# name fails the build. Its files are compiled as one, because most of the time for each would go to
# the same headers. So a name in an anonymous namespace must be the only one in its library.
function(ckpt_library name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  add_library(ckpt_${name} STATIC ${sources})
  target_link_libraries(ckpt_${name} ${ARGN})
  set_target_properties(ckpt_${name} PROPERTIES UNITY_BUILD ON)
  if(BUILD_TESTING)
    add_executable(link_${name} $<TARGET_OBJECTS:ckpt_${name}> $<TARGET_OBJECTS:empty_main>)
    target_link_libraries(link_${name} PRIVATE ckpt_${name})
    set_target_properties(link_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY .)
  endif()
endfunction()
file(CONFIGURE OUTPUT empty_main.cpp CONTENT "int main() {}\n")
add_library(empty_main OBJECT "${PROJECT_BINARY_DIR}/empty_main.cpp")

# Gives the library ckpt_NAME the function MODULE_library(), which returns the bytes of the shared
# object that core/MODULE builds.
function(ckpt_embed name module)
  set(file "${PROJECT_BINARY_DIR}/core/${module}/libckpt_${module}.so")
  set(source "${CMAKE_CURRENT_BINARY_DIR}/${module}_library.cpp")
  configure_file("${PROJECT_SOURCE_DIR}/core/base/embedded.cpp.in" "${source}" @ONLY)
  set_source_files_properties("${source}" PROPERTIES OBJECT_DEPENDS "${file}"
                              SKIP_UNITY_BUILD_INCLUSION ON)
  target_sources(ckpt_${name} PRIVATE "${source}")
  add_dependencies(ckpt_${name} ckpt_${module})
endfunction()

add_subdirectory(core)
add_subdirectory(io)
add_subdirectory(transport)
add_subdirectory(tools)
if(BUILD_TESTING)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
