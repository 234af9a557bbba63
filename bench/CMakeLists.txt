find_package(benchmark REQUIRED)
add_executable(kernel_bench kernels.cpp)
target_link_libraries(kernel_bench PRIVATE
  ckpt_agent_parts ckpt_io benchmark::benchmark PkgConfig::hwy PkgConfig::zstd)
