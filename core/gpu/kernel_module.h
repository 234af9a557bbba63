#pragma once

#include <sys/ioctl.h>

#include <cstdint>

/// The requests that NVIDIA's kernel module takes on /dev/nvidiactl. The numbers and layouts are
/// those of its open source (nvos.h). It rejects parameters of another size than it expects.
namespace ckpt::kernel_module {

using Handle = std::uint32_t;

enum class Class : std::uint32_t {
  kClient = 0x41,
  kDevice = 0x80,
  kSubdevice = 0x2080,
  kChannelGroup = 0xa06c
};

/// NVOS21_PARAMETERS. The driver itself uses a longer form, which agrees up to `parameters`.
struct Allocation {
  Handle client = 0;
  Handle parent = 0;
  Handle object = 0;
  Class kind = Class::kClient;
  void* parameters = nullptr;
  std::uint32_t parameter_bytes = 0;
  std::uint32_t status = 0;
};

/// NVOS54_PARAMETERS
struct Control {
  Handle client = 0;
  Handle object = 0;
  std::uint32_t command = 0;
  std::uint32_t flags = 0;
  void* parameters = nullptr;
  std::uint32_t parameter_bytes = 0;
  std::uint32_t status = 0;
};

/// NVOS00_PARAMETERS
struct Release {
  Handle client = 0;
  Handle parent = 0;
  Handle object = 0;
  std::uint32_t status = 0;
};

/// Each generation of GPUs has a class of its own for channels, and all end alike.
constexpr bool is_channel(Class kind) { return (static_cast<std::uint32_t>(kind) & 0xffU) == 0x6f; }

inline constexpr unsigned long kRelease = _IOWR('F', 0x29, Release);
inline constexpr unsigned long kAllocate = _IOWR('F', 0x2b, Allocation);
inline constexpr unsigned long kControl = _IOWR('F', 0x2a, Control);

/// The driver keeps the addresses below this for itself.
inline constexpr std::uint64_t kDriversOwnEnd = 0x3'0020'0000;

/// For a mapping of /dev/nvidiactl. Each context has one such, for its orders to the GPU.
constexpr bool is_push_buffer(std::uint64_t begin, std::uint64_t end) {
  return end <= kDriversOwnEnd && end - begin >= (std::uint64_t{16} << 20U);
}

/// Whether `request` is `kind`, in a form that is at least as long.
constexpr bool is_request(unsigned long request, unsigned long kind) {
  return _IOC_TYPE(request) == _IOC_TYPE(kind) && _IOC_NR(request) == _IOC_NR(kind) &&
         _IOC_SIZE(request) >= _IOC_SIZE(kind);
}

/// Whether the module carried out `Parameters::kCommand` on that object.
template <typename Parameters>
bool control(int fd, Handle client, Handle object, Parameters& parameters) {
  Control request{client, object, Parameters::kCommand, 0, &parameters, sizeof parameters};
  return ::ioctl(fd, kControl, &request) == 0 && request.status == 0;
}

}  // namespace ckpt::kernel_module
