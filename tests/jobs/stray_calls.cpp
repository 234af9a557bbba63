// A library with several ways to the driver. Each writes one word to the GPU.

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>

extern "C" {

int cuMemcpyHtoD_v2(std::uint64_t to, const void* from, std::size_t bytes);
[[gnu::weak]] int cuMemsetFromTheFuture(std::uint64_t to, unsigned word);

int write_linked(std::uint64_t to, unsigned word) {
  return cuMemcpyHtoD_v2(to, &word, sizeof word);
}

int write_newer(std::uint64_t to, unsigned word) { return cuMemsetFromTheFuture(to, word); }

// As the CUDA runtime does.
int write_looked_up(std::uint64_t to, unsigned word) {
  static void* const function = ::dlsym(::dlopen("libcuda.so.1", RTLD_NOW), "cuMemcpyHtoD_v2");
  return reinterpret_cast<decltype(&cuMemcpyHtoD_v2)>(function)(to, &word, sizeof word);
}

// As layers that virtualise the GPU do.
int write_by_glibc(std::uint64_t to, unsigned word) {
  static void* const function = reinterpret_cast<decltype(&dlsym)>(::dlvsym(
      RTLD_DEFAULT, "dlsym", "GLIBC_2.2.5"))(::dlopen("libcuda.so.1", RTLD_NOW), "cuMemcpyHtoD_v2");
  return reinterpret_cast<decltype(&cuMemcpyHtoD_v2)>(function)(to, &word, sizeof word);
}
}
