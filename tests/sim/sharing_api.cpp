// The simulated driver's functions by which processes share memory and wait for each other.

#include "tests/sim/calls.h"
#include "tests/sim/sim_gpu.h"

namespace sim {
namespace {

using ckpt::tracker::kPosixDescriptor;

constexpr std::uint64_t kIpcBytes = 4U << 20U;

// It stands for no memory of anyone else's, and only takes a handle.
int make_placeholder(Handle* handle) {
  return on_device(
      [&](Device& gpu) { return gpu.mapped.create(handle, 2U << 20U, {}, gpu.places[0]); });
}

}  // namespace

extern "C" {

int cuMemExportToShareableHandle(int* fd, Handle handle, int type, std::uint64_t /*flags*/) {
  if (const int failure = injected_failure("cuMemExportToShareableHandle")) return failure;
  if (type != kPosixDescriptor) return kOk;
  return on_device([&](const Device& gpu) {
    if (has("stray-write") && gpu.mapped.find(handle) != nullptr)
      ++gpu.mapped.find(handle)->data[0];
    return gpu.mapped.export_handle(fd, handle);
  });
}

int cuMemImportFromShareableHandle(Handle* handle, std::intptr_t fd, int type) {
  if (const int failure = injected_failure("cuMemImportFromShareableHandle")) return failure;
  if (type != kPosixDescriptor) return make_placeholder(handle);
  return on_device(
      [&](Device& gpu) { return gpu.mapped.import_handle(handle, static_cast<int>(fd)); });
}

int cuMulticastCreate(Handle* handle, const void* /*properties*/) {
  return make_placeholder(handle);
}

int cuMemGetHandleForAddressRange(int* fd) {
  *fd = ::open("/dev/null", O_RDONLY | O_CLOEXEC);
  return kOk;
}

int cuIpcGetMemHandle(void* /*handle*/, Address address) {
  return on_device([&](const Device& gpu) {
    return gpu.mapped.mapping_at(address) == nullptr ? kOk : kInvalidValue;
  });
}

int cuIpcOpenMemHandle_v2(Address* /*address*/) {
  count_import(kIpcBytes, true);
  return kOk;
}

int cuIpcCloseMemHandle(Address /*address*/) {
  if (!has(imports_of("self"))) return kInvalidValue;
  count_import(kIpcBytes, false);
  return kOk;
}

int cuIpcGetEventHandle() { return kNotSupported; }
int cuIpcOpenEventHandle() { return kNotSupported; }

int cuStreamWriteValue32_v2(void* stream, Address to, std::uint32_t value, unsigned /*flags*/) {
  return enqueue(stream,
                 {[=, gpu = gpu_of(current)] { device->word_at(to, gpu) = value; }, {}, true});
}

int cuStreamWaitValue32_v2(void* stream, Address at, std::uint32_t value, unsigned /*flags*/) {
  return enqueue(stream,
                 {[] {}, [=, gpu = gpu_of(current)] { return device->word_at(at, gpu) >= value; }});
}
}

}  // namespace sim
